//! Connections by socket address, and the files that they take.

use crate::worker;
use polyrail::{ClientOptions, ConnectionRequest, Listener, Worker};
use polyrail_testkit::{Authority, eventually};
use std::net::{TcpListener, TcpStream};
use std::{fs, io::Read};

const LOOPBACK: &[&str] = &["127.0.0.1"];

fn showing(files: &[String; 2]) -> [(&str, &str); 2] {
    [("tls.certificate", &files[0]), ("tls.key", &files[1])]
}

/// Gives the request that the server sees, or the client's error.
fn knock(
    client: &Worker,
    (server, listener): (&Worker, &Listener),
) -> Result<ConnectionRequest, String> {
    let endpoint = client.connect_to(listener.address(), ClientOptions::default());
    let endpoint = endpoint.map_err(|error| error.to_string())?;
    let (failures, failure) = std::sync::mpsc::channel();
    endpoint.on_failure(move |error| _ = failures.send(error.to_string()));
    let mut outcome = None;
    eventually("a request or an error", || {
        client.progress();
        server.progress();
        outcome = (listener.try_next().map(Ok)).or_else(|| failure.try_recv().ok().map(Err));
        outcome.is_some()
    });
    outcome.unwrap()
}

#[test]
fn with_no_files_they_refuse_and_say_what_to_set_even_beside_tcp() {
    for transports in ["tls", "tcp,tls"] {
        let bare = worker(&[("transports", transports)]);
        let error = bare.bind("127.0.0.1:0").unwrap_err().to_string();
        assert!(error.contains("set tls.certificate and tls.key"), "{error}");
        let nobody = TcpListener::bind("127.0.0.1:0").unwrap();
        let error = bare.connect_to(nobody.local_addr().unwrap(), ClientOptions::default());
        assert!(error.unwrap_err().to_string().contains("set tls.ca"));
    }
}

#[test]
fn a_server_reads_the_identity_that_it_requires() {
    let (authority, stranger) = (Authority::new("ours"), Authority::new("theirs"));
    let (ca, own) = (authority.file("ca"), authority.issue("server", LOOPBACK));
    let trusting = [("tls.ca", &*ca), ("tls.require_client_certificate", "true")];
    let server = worker(&[showing(&own), trusting].concat());
    let listener = server.bind("127.0.0.1:0").unwrap();
    let try_with = |files| {
        knock(
            &worker(&[showing(&files), trusting].concat()),
            (&server, &listener),
        )
    };

    let request = try_with(authority.issue("alice, of sales", &[])).unwrap();
    assert_eq!(request.client_identity(), Some(r"CN=alice\, of sales"));
    assert_eq!(request.client_certificate().unwrap()[0], 0x30);
    let request = try_with(authority.issue("", &["node7.example"])).unwrap();
    assert_eq!(request.client_identity(), Some("DNS:node7.example"));
    let nameless = try_with(authority.issue("", LOOPBACK)).unwrap();
    assert_eq!(nameless.client_identity(), None);
    assert!(nameless.client_certificate().is_some());
    for (files, cause) in [
        (Default::default(), "it requires a client's certificate"),
        (
            stranger.issue("mallory", &[]),
            "does not trust the authority",
        ),
        (authority.issue_expired("bob", &[]), "has expired"),
    ] {
        let error = try_with(files).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_client_checks_the_servers_authority_and_name() {
    let (authority, stranger) = (Authority::new("ours"), Authority::new("theirs"));
    let server = worker(&showing(&authority.issue("server", &["db.example"])));
    let listener = server.bind("127.0.0.1:0").unwrap();
    let try_with = |trusted: &Authority, name| {
        let settings = [("tls.ca", &*trusted.file("ca")), ("tls.server_name", name)];
        knock(&worker(&settings), (&server, &listener))
    };
    assert_eq!(
        try_with(&authority, "db.example")
            .unwrap()
            .client_identity(),
        None
    );
    for (trusted, name, cause) in [
        (&stranger, "db.example", "not from an authority in tls.ca"),
        (&authority, "", "set tls.server_name"),
        (&authority, "db.example:7", "with no port"),
    ] {
        let error = try_with(trusted, name).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_closed_port_is_not_taken_for_a_failed_handshake() {
    let authority = Authority::new("ours");
    let client = worker(&[("tls.ca", &authority.file("ca"))]);
    let failure = |server| {
        let endpoint = client.connect_to(server, ClientOptions::default());
        let mut flush = endpoint.as_ref().unwrap().flush();
        eventually("an error", || {
            client.progress();
            flush.is_done()
        });
        flush.wait().unwrap_err().error.to_string()
    };
    let plain = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = plain.local_addr().unwrap();
    // A connection holds its own port, so nobody can listen there.
    let (holder, _far_end) = (TcpStream::connect(address).unwrap(), plain.accept());
    let error = failure(holder.local_addr().unwrap());
    assert!(
        error.contains("refused") && !error.contains("handshake"),
        "{error}"
    );

    let hang_up = std::thread::spawn(move || plain.accept()?.0.read(&mut [0; 4096]));
    let error = failure(address);
    assert!(error.contains("during the handshake"), "{error}");
    assert!(hang_up.join().unwrap().unwrap() > 0);
}

#[test]
fn files_work_as_people_save_them_and_are_read_again_when_renewed() {
    let authority = Authority::new("ours");
    let (ca, both) = (authority.file("ca"), authority.file("both"));
    let save = |to: &str, files: &[String]| {
        let mangle = |file| {
            format!(
                "\u{feff}{}",
                fs::read_to_string(file).unwrap().replace('\n', " \r\n")
            )
        };
        fs::write(to, String::from_iter(files.iter().rev().map(mangle))).unwrap();
    };
    save(&ca, std::slice::from_ref(&ca));
    save(&both, &authority.issue_expired("server", LOOPBACK));
    let (server, client) = (
        worker(&[("tls.certificate", &both)]),
        worker(&[("tls.ca", &ca)]),
    );
    let listener = server.bind("127.0.0.1:0").unwrap();
    let error = knock(&client, (&server, &listener)).unwrap_err();
    assert!(error.contains("expired"), "{error}");
    save(&both, &authority.issue("the renewed server", LOOPBACK));
    knock(&client, (&server, &listener)).unwrap();
    fs::write(&both, "half written").unwrap();
    knock(&client, (&server, &listener)).unwrap();
}

#[test]
fn a_bad_file_is_named_and_never_quoted() {
    let authority = Authority::new("ours");
    let ([certificate, key], [_, other]) = (authority.issue("a", &[]), authority.issue("b", &[]));
    let text = fs::read_to_string(&key).unwrap();
    let saved = |name: &str, text: String| {
        fs::write(authority.file(name), text).unwrap();
        authority.file(name)
    };
    let bare = String::from_iter(text.lines().filter(|line| !line.starts_with('-')));
    let cut = saved("cut", text[..text.len() - 40].to_owned());
    let joined = saved("joined", text.replace('\n', " "));
    let locked = saved("locked", text.replace("PRIVATE", "ENCRYPTED PRIVATE"));
    for (files, cause) in [
        ([&certificate, &other], "not that of the first certificate"),
        ([&certificate, &cut], "no whole private key"),
        ([&certificate, &locked], "passphrase"),
        ([&certificate, &authority.file("absent")], "No such file"),
        ([&key, &key], "no certificate in PEM"),
        ([&joined, &key], "tls.certificate is"),
        ([&certificate, &text], "not the text"),
        ([&certificate, &bare], "not the text"),
        ([&certificate, &format!("LS0tLS1C{bare}")], "not the text"),
    ] {
        let server = worker(&showing(&files.map(String::clone)));
        let error = server.bind("127.0.0.1:0").unwrap_err().to_string();
        let secret = &text.lines().nth(2).unwrap()[..16];
        assert!(error.contains(cause) && !error.contains(secret), "{error}");
    }
}
