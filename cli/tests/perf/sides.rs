//! A server and a client that were started apart, and what goes wrong between them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{ChildStderr, Stdio};

use crate::{Running, finish, polyrail, refusal, results};

struct Server {
    process: Running,
    notes: BufReader<ChildStderr>,
    port: u16,
}

impl Server {
    fn start(transports: &str) -> Self {
        let mut command = polyrail("perf --bind 127.0.0.1 -p 0");
        command
            .env("POLYRAIL_TRANSPORTS", transports)
            .stderr(Stdio::piped());
        let mut process = Running(command.spawn().unwrap());
        let mut notes = BufReader::new(process.0.stderr.take().unwrap());
        let mut line = String::new();
        notes.read_line(&mut line).unwrap();
        let port = line
            .trim()
            .rsplit(':')
            .next()
            .unwrap()
            .parse()
            .expect(&line);
        Self {
            process,
            notes,
            port,
        }
    }

    fn client(&self, options: &str) -> std::process::Command {
        polyrail(&format!("perf 127.0.0.1 -p {} {options}", self.port))
    }

    fn complaint(mut self) -> String {
        assert!(!self.process.succeeds());
        let mut text = String::new();
        self.notes.read_to_string(&mut text).unwrap();
        text
    }
}

#[test]
fn the_server_runs_what_the_client_asks_and_then_ends() {
    let mut server = Server::start("all");
    let results = results(&mut server.client("-t tag_bw -s 1048576 -n 5 -w 0 -O 2 --verify"));
    assert_eq!(
        (&results[0]["size"], &results[0]["verified"]),
        (&1048576.into(), &true.into())
    );
    assert!(server.process.succeeds());
}

#[test]
fn with_no_common_transport_each_candidate_is_named() {
    let server = Server::start("shm");
    let said = refusal(
        server
            .client("-t tag_lat")
            .env("POLYRAIL_TRANSPORTS", "tcp"),
    );
    for said in [said, server.complaint()] {
        assert!(
            ["cannot reach the peer", "shm", "tcp"]
                .iter()
                .all(|part| said.contains(part)),
            "{said}"
        );
    }
}

#[test]
fn a_misspelt_setting_is_reported_once_with_the_nearest_name() {
    for (variable, value, nearest) in [
        ("POLYRAIL_TRANSPORT", "tcp", "POLYRAIL_TRANSPORTS"),
        ("POLYRAIL_TRANSPORTS", "^tpc", "tcp"),
        ("POLYRAIL_MODULES", "smh,tcp", "shm"),
    ] {
        let said = finish(polyrail("perf --local -t tag_lat -n 1 -w 0").env(variable, value)).err;
        let lines = said
            .lines()
            .filter(|line| line.contains("did you mean") && line.contains(nearest));
        assert_eq!(lines.count(), 1, "{said}");
    }
}

#[test]
fn the_server_ends_when_its_client_is_killed_mid_test() {
    let server = Server::start("all");
    let (_, file) = crate::batch("", "short -n 1\nendless -n 1000000000000");
    let mut command = server.client("-t tag_lat -w 0 -E sleep -b");
    let mut client = Running(
        command
            .arg(file.path())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let mut rows = BufReader::new(client.0.stdout.take().unwrap()).lines();
    assert!(rows.nth(1).unwrap().unwrap().starts_with("short"));
    std::thread::sleep(std::time::Duration::from_millis(100));
    drop(client);
    assert!(server.complaint().contains("the peer has gone away"));
}

#[test]
fn a_client_of_another_program_is_named_as_such() {
    let server = Server::start("all");
    let mut stranger = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
    stranger.write_all(&[1, 0, 0, 0]).unwrap();
    assert!(
        server
            .complaint()
            .contains("not this version of `polyrail perf`")
    );
}
