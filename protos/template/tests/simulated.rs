//! The real handlers and guest side, on a faulty network in virtual time.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use protocol::Protocol;
use weft_sim::{Link, Network, Node};

#[test]
fn every_question_is_answered_once_on_a_bad_network() {
    for seed in 0..20 {
        let mut network = Network::new(seed);
        network.link = Link {
            loss: 0.3,
            duplication: 0.1,
            reordering: 0.1,
            corruption: 0.1,
            ..Link::default()
        };
        let [here, there] = [1, 2].map(|host| IpAddr::from([10, 0, 0, host]));
        let [near, far] = [here, there].map(|address| network.add(Node::new(&[address])));
        let mut client = Protocol::load(&mut network[near]).unwrap();
        let _server = Protocol::load(&mut network[far]).unwrap();

        let mut expected = BTreeMap::new();
        for question in 0..50 {
            let id = client.ask(&network[near], there, question).unwrap();
            expected.insert(id, question);
        }
        let is_done = network.run_until(Duration::from_secs(5), |_| {
            for (id, answer) in client.answers() {
                assert_eq!(expected.remove(&id), Some(answer), "seed {seed}");
            }
            expected.is_empty()
        });
        assert!(is_done, "seed {seed}: {expected:?} were not answered");
    }
}
