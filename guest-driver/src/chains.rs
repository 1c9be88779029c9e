//! The chains that a tenant makes of its own functions.

use weft_abi::Plain;
use weft_abi::control::{ChainSetup, MAP_NAME, Operation};
use weft_abi::function::FROM_OUTSIDE;

use crate::{Device, Error, Program, Result};

/// Which of a tenant's packets a chain sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Device {
    /// Has packets cross a graph of loaded functions, such as `"filter -> count; filter:2 ->
    /// drop"`.
    /// `names` says which program each word stands for. If this fails, the old chain runs on.
    ///
    /// An empty `graph` brings back the default: no function on egress, and on ingress all those
    /// that egress has not, in the order of their slots. `"out"` has no function at all.
    pub fn set_chain(
        &mut self,
        direction: Direction,
        graph: &str,
        names: &[(&str, Program)],
    ) -> Result<()> {
        let mut setup = ChainSetup {
            side: FROM_OUTSIDE + direction as u32,
            ..ChainSetup::zeroed()
        };
        for &(name, program) in names {
            self.history(program)?;
            let place = &mut setup.names[program.0];
            if name.len() >= MAP_NAME || place[0] != 0 {
                return Err(Error::Invalid(format!(
                    "{name:?} cannot name a function: give each one name, of fewer than {MAP_NAME} bytes"
                )));
            }
            place[..name.len()].copy_from_slice(name.as_bytes());
        }
        let body = [setup.as_bytes(), graph.as_bytes()].concat();
        self.request(Operation::Chain, &body)?;
        self.chains[direction as usize] = Some(body);
        Ok(())
    }
}
