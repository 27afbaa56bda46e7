//! Clients that are not Polyrail's knock at a worker that the test started.

use crate::actor::{Actor, MIB, PROGRAM};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io::{Read, Write};
use std::{net::TcpStream, time::Duration};

#[track_caller]
fn assert_dropped(mut stray: TcpStream) {
    stray
        .set_read_timeout(Some(Duration::from_secs(150)))
        .unwrap();
    if let Err(error) = stray.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
}

#[test]
fn strays_are_dropped_unseen_and_real_peers_still_connect() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .unwrap();
    // On the defaults, the last few silent ones would be kept for five minutes.
    let settings = [
        ("POLYRAIL_DEVICES", "lo"),
        ("POLYRAIL_CONNECT_TIMEOUT", "2s"),
    ];
    let server = Actor::start(std::process::Command::new(PROGRAM).envs(settings));
    let client = Actor::local("tcp");
    let address = server.ask("listen");
    let knock = || TcpStream::connect(&address).unwrap();
    let before = server.resident_bytes();

    let mut rng = fastrand::Rng::with_seed(1);
    let mut noise = |length| Vec::from_iter((0..length).map(|_| rng.u8(..)));
    let framed = [&[0xb7, 0x50, 1, 24, 0, 0, 0, 0][..], &noise(24)].concat();
    for words in [
        b"GET / HTTP/1.1\r\nHost: x\r\n\r\n".to_vec(),
        noise(4000),
        framed,
    ] {
        let mut stray = knock();
        stray.write_all(&words).unwrap();
        assert_dropped(stray);
    }

    let silent = Vec::from_iter((0..1000).map(|_| knock()));
    assert_eq!(server.ask("has-request"), "false");
    let growth = server.resident_bytes().saturating_sub(before);
    println!("1,000 idle connections cost {} KiB", growth >> 10);
    assert!(growth < 16 * MIB);

    server.tell("accept client");
    client.does(&format!("dial server {address}"));
    server.succeeds();
    client.sends_to("server", &server);
    silent.into_iter().for_each(assert_dropped);
    client.sends_to("server", &server);
    assert_eq!(server.ask("has-request"), "false");
    assert_eq!(server.ask("failed-peers"), "0");
}
