//! More clients at once than the kernel's queue of a listener holds.

use super::joined;
use crate::actor::Actor;
use polyrail_testkit::{Authority, eventually};

const CLIENTS: usize = 160;

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn a_backlog_of_128_loses_none_of_160_clients() {
    let authority = Authority::new("ours");
    let [certificate, key] = authority.issue("server", &["10.0.0.2"]);
    for transport in ["tcp", "tls"] {
        let hosts = joined(1);
        hosts[1].sh("echo 128 >/proc/sys/net/core/somaxconn");
        let settings = [
            ("TRANSPORTS", transport),
            ("TLS_CERTIFICATE", &certificate),
            ("TLS_KEY", &key),
            ("TLS_CA", &authority.file("ca")),
        ];
        let [clients, server] = hosts.each_ref().map(|host| Actor::with(host, &settings));
        let address = server.ask("listen 10.0.0.2:0");
        server.stop();
        (0..CLIENTS).for_each(|n| clients.does(&format!("dial {n} {address}")));
        eventually("an overflow", || {
            hosts[0].sh("ss -Htn state syn-sent").lines().count() > 0
        });
        server.signal(rustix::process::Signal::CONT);
        (0..CLIENTS).for_each(|n| server.does(&format!("accept {n}")));
        (0..CLIENTS).for_each(|n| clients.does(&format!("send {n} 1 1 8")));
        (0..CLIENTS).for_each(|_| server.does("receive 1 1 8"));
        assert_eq!(clients.ask("handler-calls"), "0", "{transport}");
    }
}
