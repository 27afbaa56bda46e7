//! Runs each example on shm and on tcp.

use polyrail_testkit::Limited;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

/// The transports that are allowed, and the one that should carry the data.
const CHOICES: [(&str, &str); 2] = [("shm,tcp", "shm"), ("tcp", "tcp")];

fn command(program: &str, transports: &str) -> Command {
    let mut command = Command::new(program);
    command.envs([
        ("POLYRAIL_TRANSPORTS", transports),
        ("POLYRAIL_DEVICES", "lo"),
    ]);
    command
}

#[test]
fn hello_and_counter() {
    for (allowed, _) in CHOICES {
        let output = |program| command(program, allowed).succeeds_within(120);
        assert_eq!(output(env!("CARGO_BIN_EXE_hello")), "hello, world\n");
        assert_eq!(
            output(env!("CARGO_BIN_EXE_counter")),
            "the counter is 4000\n"
        );
    }
}

#[test]
fn echo() {
    for (allowed, used) in CHOICES {
        let mut server = command("timeout", allowed);
        server.args(["300", env!("CARGO_BIN_EXE_echo-server")]);
        let mut server = server.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
        let line = lines.next().unwrap().unwrap();
        let address = line.strip_prefix("listening on ").unwrap();
        for text in ["first", "second"] {
            let mut client = command(env!("CARGO_BIN_EXE_echo-client"), allowed);
            let output = client.args([address, text]).succeeds_within(120);
            assert_eq!(output, format!("{text} (by {used})\n"));
        }
        Command::new("sh")
            .args(["-c", "kill $0", &server.id().to_string()])
            .succeeds_within(60);
        server.wait().unwrap();
    }
}
