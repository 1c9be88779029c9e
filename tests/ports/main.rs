//! Tests of ports and networks.
