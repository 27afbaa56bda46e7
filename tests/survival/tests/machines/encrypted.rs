//! What crosses a link between two machines that encrypt, and what a bad connection costs.

use super::joined;
use crate::actor::{Actor, MIB};
use polyrail_testkit::{Authority, Caps, Host, eventually};
use rustix::net::{self, AddressFamily, RecvFlags, SocketType, sockopt};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::{thread, time::Duration};

const TLS: (&str, &str) = ("TRANSPORTS", "tls");
const REQUIRED: (&str, &str) = ("ENCRYPTION", "required");

/// Every packet that a host sends or gets while `work` runs, on any link.
fn capture(host: &Host, work: impl FnOnce()) -> Vec<Vec<u8>> {
    let tap = || net::socket(AddressFamily::PACKET, SocketType::RAW, Some(net::eth::ALL)).unwrap();
    let tap = host.within(tap);
    sockopt::set_socket_recv_buffer_size_force(&tap, 256 * MIB).unwrap();
    let pause = Some(Duration::from_millis(100));
    sockopt::set_socket_timeout(&tap, sockopt::Timeout::Recv, pause).unwrap();
    work();
    let mut packet = vec![0; 1 << 17];
    std::iter::from_fn(|| {
        let (length, _) = net::recv(&tap, &mut packet, RecvFlags::empty()).ok()?;
        Some(packet[..length].to_vec())
    })
    .collect()
}

/// Whether packets show a message, whose bytes are nearly all one odd number.
fn shows_payload(packets: &[Vec<u8>]) -> bool {
    let is_run = |bytes: &[u8]| bytes[0] % 2 == 1 && bytes[1..] == bytes[..31];
    (packets.iter()).any(|packet| packet.chunks_exact(32).any(is_run))
}

/// Whether they show the secret, which is the only part of an address with 16 random bytes in a row
/// that is ever sent.
fn shows_secret(packets: &[Vec<u8>], address: &str) -> bool {
    let address = hex::decode(address).unwrap();
    let is_random = |part: &&[u8]| part.iter().filter(|&&byte| byte == 0).count() < 4;
    let parts =
        std::collections::HashSet::<&[u8]>::from_iter(address.windows(16).filter(is_random));
    let mut short = packets.iter().filter(|packet| packet.len() < 1000);
    short.any(|packet| packet.windows(16).any(|part| parts.contains(part)))
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn nothing_crosses_in_the_clear_on_any_rail_or_flow() {
    for (setting, transport) in [(("ENCRYPTION", "optional"), "tcp"), (REQUIRED, "tls")] {
        let hosts = joined(2);
        let caps = Caps {
            megabits: 40,
            flows: 8,
            is_first_slow: false,
        };
        caps.apply(&hosts);
        super::shape(&hosts, 1, 40);
        let settings = [setting, ("TCP_PORT_RANGE", Caps::LISTENING_PORTS)];
        let [near, far] = hosts.each_ref().map(|host| Actor::with(host, &settings));
        let packets = capture(&hosts[1], || {
            assert_eq!(
                near.meets("peer", &far),
                format!("{transport}/eth0 {transport}/eth1")
            );
            near.does(&format!("put-and-get peer {}", far.ask("register 100000")));
        });
        assert!(packets.iter().map(Vec::len).sum::<usize>() > 20 * MIB);
        let shown = [
            shows_payload(&packets),
            shows_secret(&packets, &far.address),
        ];
        assert_eq!(shown, [transport == "tcp"; 2], "{transport}");
    }
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn a_peer_that_cannot_encrypt_is_told_so_and_a_local_one_keeps_shm() {
    let hosts = joined(1);
    let strict = Actor::with(&hosts[0], &[REQUIRED]);
    let [local, plain] = hosts.each_ref().map(Actor::on);
    let error = strict.ask(&format!("connect peer {}", plain.address));
    let has = |error: &str, text| assert!(error.contains(text), "{error}");
    has(&error, "the peer's address has no tls device");
    has(
        &error,
        "encryption = \"required\", from POLYRAIL_ENCRYPTION",
    );
    let error = plain.ask(&format!("connect peer {}", strict.address));
    has(&error, "this worker has no tls device");
    assert_eq!(strict.meets("local", &local), "shm/memory");
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn another_key_at_the_address_is_refused_before_anything_is_sent() {
    let hosts = joined(1);
    let start = || Actor::with(&hosts[1], &[TLS, ("TLS_PORT_RANGE", "5000")]);
    let (address, near) = (start().address.clone(), Actor::with(&hosts[0], &[TLS]));
    let successor = start();
    near.meets("successor", &successor);
    near.does(&format!("connect gone {address}"));
    let error = near.ask("send gone 1 1 8");
    assert!(
        error.contains("key is not the one in the worker's address"),
        "{error}"
    );
    near.sends_to("successor", &successor);
}

/// Passes one connection on to `server`, and flips a bit of the client's byte at `offset`.
fn relay(host: &Host, server: &str, offset: usize) -> String {
    let listen = || (TcpListener::bind("10.0.0.2:0"), TcpStream::connect(server));
    let (Ok(listener), Ok(mut upstream)) = host.within(listen) else {
        panic!("cannot make the relay");
    };
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        let mut client = listener.accept()?.0;
        let (mut from, mut to) = (upstream.try_clone()?, client.try_clone()?);
        thread::spawn(move || {
            (
                std::io::copy(&mut from, &mut to),
                to.shutdown(std::net::Shutdown::Both),
            )
        });
        std::io::copy(&mut (&client).take(offset as u64), &mut upstream)?;
        let mut byte = [0];
        client.read_exact(&mut byte)?;
        upstream.write_all(&[byte[0] ^ 0x10])?;
        std::io::copy(&mut client, &mut upstream)
    });
    address
}

#[test]
#[ignore = "needs root: cargo xtask test survival"]
fn an_altered_byte_an_expired_certificate_or_a_plain_client_fails_alone() {
    let (hosts, authority) = (joined(1), Authority::new("ours"));
    let (ca, own) = (authority.file("ca"), authority.issue("both", &["10.0.0.2"]));
    let start = |side: usize, [certificate, key]: &[String; 2]| {
        let files = [
            ("TLS_CERTIFICATE", &**certificate),
            ("TLS_KEY", key),
            ("TLS_CA", &ca),
        ];
        let rest = [
            TLS,
            ("TLS_REQUIRE_CLIENT_CERTIFICATE", "true"),
            ("LOG", "trace"),
        ];
        Actor::with(&hosts[side], &[files, rest].concat())
    };
    let (server, client) = (start(1, &own), start(0, &own));
    let address = server.ask("listen 10.0.0.2:0");
    let connect = |name: &str, address: &str| {
        server.tell(&format!("accept {name}"));
        client.does(&format!("dial {name} {address}"));
        server.succeeds();
    };
    let fails = |actor: &Actor, command: &str, [theirs, ours]: [&str; 2]| {
        let error = actor.ask(command);
        assert!(error.contains(theirs), "{error}");
        eventually(ours, || server.log().contains(ours));
        client.sends_to("good", &server);
    };
    connect("good", &address);

    let expired = start(0, &authority.issue_expired("old", &[]));
    expired.does(&format!("dial server {address}"));
    fails(
        &expired,
        "flush server",
        ["has expired", "certificate expired"],
    );

    let plain = Actor::on(&hosts[0]);
    plain.does(&format!("dial server {address}"));
    fails(
        &plain,
        "flush server",
        ["it speaks TLS", "bytes that are not TLS"],
    );

    // The byte lies amid the first record of the only large message.
    connect("relayed", &relay(&hosts[1], &address, 12_000));
    client.does("send relayed 2 1 30000");
    eventually("the handler", || client.ask("handler-calls") == "1");
    fails(
        &client,
        "send relayed 2 1 8",
        ["altered on the way", "record fails its check"],
    );

    assert_eq!(server.ask("has-request"), "false");
    let (key, logs) = (
        std::fs::read_to_string(&own[1]).unwrap(),
        server.log() + &client.log(),
    );
    assert!(key.lines().all(|line| !logs.contains(line)));
}
