//! When the module starts, and what `encryption = "required"` leaves.

use crate::{context, worker};
use polyrail::Worker;

const REQUIRED: (&str, &str) = ("encryption", "required");

fn transports(settings: &[(&str, &str)]) -> Vec<String> {
    let context = context(settings).unwrap();
    let resources = context.modules().resources().iter();
    resources.map(|it| it.transport.name().to_owned()).collect()
}

#[test]
fn it_starts_only_on_request_and_then_alone_if_encryption_is_required() {
    assert_eq!(transports(&[]), ["shm", "tcp"]);
    assert_eq!(transports(&[("transports", "^tcp")]), ["shm"]);
    assert_eq!(transports(&[("transports", "tls,shm")]), ["shm", "tls"]);
    assert_eq!(
        transports(&[("modules.required", "tls")]),
        ["shm", "tcp", "tls"]
    );
    assert_eq!(transports(&[REQUIRED]), ["shm", "tls"]);
    let error = context(&[REQUIRED, ("transports", "tcp")])
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("does not encrypt") && error.contains("such as tls"),
        "{error}"
    );
}

#[test]
fn lanes_say_whether_they_are_encrypted() {
    for (transport, encrypted) in [("tcp", false), ("tls", true)] {
        let [near, far] = [(); 2].map(|()| worker(&[("transports", transport)]));
        let lanes = near.connect(far.address()).unwrap().lanes().unwrap().lanes;
        assert_eq!(
            (&*lanes[0].transport, lanes[0].encrypted),
            (transport, encrypted)
        );
    }
}

#[test]
fn its_sockets_follow_tcps_settings_unless_it_has_its_own() {
    for transports in ["tls", "tcp,tls"] {
        let context = context(&[
            ("transports", transports),
            ("tcp.port_range", "20000-29999"),
            ("tcp.timeout", "9 s"),
            ("tls.timeout", "7 s"),
        ]);
        let config = context.as_ref().unwrap().config();
        assert_eq!(config.text("tls.port_range"), "20000-29999");
        assert_eq!(config.duration("tls.timeout").as_secs(), 7);
    }
}

/// The handshake needs the peer's program, and only its machine's silence may run a timeout out.
#[test]
fn a_peer_that_computes_through_the_handshake_is_not_given_up() {
    let settings = [
        ("transports", "tls"),
        ("progress.background", "false"),
        ("connect.timeout", "300ms"),
    ];
    let [near, far] = [(); 2].map(|()| Worker::new(&context(&settings).unwrap()).unwrap());
    let endpoint = near.connect(far.address()).unwrap();
    let (mut send, start) = (endpoint.send(1, "late"), std::time::Instant::now());
    polyrail_testkit::eventually("time", || {
        (near.progress(), start.elapsed()).1.as_secs() >= 1
    });
    let mut receive = far.receive(1, !0, vec![0; 4]);
    polyrail_testkit::eventually("the message", || {
        near.progress();
        far.progress();
        send.is_done() && receive.is_done()
    });
    send.wait().unwrap();
    assert_eq!(receive.wait().unwrap().buffer, b"late");
}

#[test]
fn a_certificate_for_a_module_that_has_not_started_is_worth_a_warning() {
    let warning = |settings| {
        let context = context(settings).unwrap();
        (context.modules()).encryption_set_up_in_vain(context.config())
    };
    let text = warning(&[("tls.certificate", "a.pem")]).unwrap();
    assert!(text.contains("tls.certificate is set") && text.contains("name tls in"));
    assert_eq!(warning(&[("tls.certificate", "a.pem"), REQUIRED]), None);
    assert_eq!(warning(&[("tcp.timeout", "9 s")]), None);
}
