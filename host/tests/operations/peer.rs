//! A second process, which runs the same test in the role of the sender.

use crate::rig::{Fabric, Site};
use polyrail::{Address, Endpoint, Worker};
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

const ROLE: &str = "POLYRAIL_TEST_PEER";

/// A child that is killed if its test ends first.
pub struct Peer(pub Child);

impl Peer {
    /// In the child, runs `role` on an endpoint to the parent, and exits. In the parent, gives the
    /// worker that the child talks to.
    pub fn start(fabric: Fabric, role: impl FnOnce(Worker, Endpoint)) -> (Worker, Self) {
        let worker = Site::new(fabric, &[]).worker();
        if let Ok(length) = std::env::var(ROLE) {
            let mut address = vec![0; length.parse().unwrap()];
            std::io::stdin().read_exact(&mut address).unwrap();
            let endpoint = worker.connect(&Address::from_bytes(&address).unwrap());
            role(worker, endpoint.unwrap());
            std::process::exit(0);
        }
        let address = worker.address().as_bytes();
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap()])
            .env(ROLE, address.len().to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        child.stdin.as_mut().unwrap().write_all(address).unwrap();
        (worker, Self(child))
    }

    pub fn has_exited(&mut self) -> bool {
        let status = self.0.try_wait().unwrap();
        status.inspect(|status| assert!(status.success())).is_some()
    }
}

/// Makes no call on the library until the parent has gone.
pub fn sleep_for_good() {
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
