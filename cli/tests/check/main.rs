//! `polyrail check`, against the plugin in `tests/fixtures/misbehaving`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A folder that holds the compiled fixture.
struct Fixture(TempDir);

impl Fixture {
    fn new() -> Self {
        let fixture = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        let mut cc = Command::new("cc");
        cc.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
        cc.args(["-shared", "-fPIC", "-Iplugin-api/include"]);
        cc.args(["tests/fixtures/misbehaving/plugin.c", "-o"]);
        assert!(cc.arg(fixture.file()).status().unwrap().success());
        fixture
    }

    fn file(&self) -> PathBuf {
        self.0.path().join("libpolyrail_faulty.so")
    }

    fn check(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_polyrail"));
        command.arg("check").args(arguments).current_dir(&self.0);
        command.env_clear().envs(variables.iter().copied());
        command.output().unwrap()
    }

    fn report(&self, fault: &str, arguments: &[&str]) -> Value {
        let arguments = [&["libpolyrail_faulty.so", "--json"], arguments].concat();
        let output = self.check(&arguments, &[("POLYRAIL_FAULTY_FAULT", fault)]);
        let report: Value = serde_json::from_slice(&output.stdout).expect(fault);
        assert_eq!(report["passed"], output.status.success());
        report
    }

    /// Checks that the fault fails `case`, with a detail that contains `symptom`.
    fn catches(&self, fault: &str, case: &str, symptom: &str, timeout: &str) {
        let report = self.report(fault, &["--case", case, "--timeout", timeout]);
        let found = &report["cases"][0];
        assert_eq!(
            (&found["case"], &found["outcome"]),
            (&case.into(), &"failed".into()),
            "{fault}"
        );
        let detail = found["detail"].as_str().unwrap();
        assert!(detail.contains(symptom), "{fault}: {detail}");
        assert!(found["rule"].as_str().unwrap().ends_with('.'));
        assert_eq!(report["passed"], false);
    }

    fn refuses(&self, arguments: &[&str], variables: &[(&str, &str)], reason: &str) {
        let output = self.check(arguments, variables);
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{arguments:?}: {said}");
        assert!(said.contains(reason), "{arguments:?}: {said}");
    }
}

#[test]
fn a_sound_plugin_passes_and_every_case_is_accounted_for() {
    let report = Fixture::new().report("chatter", &["--timeout", "180"]);
    assert_eq!(report["passed"], true, "{report:#}");
    let cases = report["cases"].as_array().unwrap();
    assert_eq!(cases.len(), polyrail_conformance::cases().count());
    let unclaimed = cases
        .iter()
        .find(|it| it["case"] == "manager.dial")
        .unwrap();
    assert_eq!(unclaimed["outcome"], "not_applicable");
    assert_eq!(unclaimed["detail"], "it has no connection manager");
}

#[test]
fn each_broken_rule_is_named() {
    let fixture = Fixture::new();
    for (fault, case, symptom) in [
        ("lose", "send.order", "lost or out of order"),
        ("reorder", "send.order", "lost or out of order"),
        ("repeat", "send.order", "arrived twice"),
        ("short_takes_and_declines", "short.sizes", "arrived twice"),
        ("short_pends", "short.sizes", "not OK or WOULD_BLOCK"),
        ("empty_run", "short.sizes", "delivered 0 messages"),
        ("null_payload", "short.sizes", "a null payload"),
        ("corrupt", "send.order", "is corrupt at byte"),
        ("truncate", "send.order", "bytes and arrived with"),
        ("stray_token", "send.order", "which it does not hold"),
        ("crash", "send.order", "SIGSEGV"),
        ("exit", "send.order", "exit status: 0"),
        ("overstate", "send.max_payload", "the connection was lost"),
        (
            "drop_when_full",
            "disconnect.delivers",
            "were reported complete",
        ),
        ("keep_token", "disconnect.delivers", "tokens still out"),
        ("lost_twice", "disconnect.delivers", "lost twice"),
        ("overstate", "get.limit", "4097 bytes"),
        ("whole_words", "put.alignment", "is wrong"),
        ("whole_words", "get.alignment", "is wrong"),
        (
            "ignore_bounds",
            "registration.bounds",
            "changed the peer's memory",
        ),
        (
            "ignore_access",
            "registration.access",
            "changed the peer's memory",
        ),
        (
            "never_revoke",
            "registration.revoked",
            "changed the peer's memory",
        ),
        (
            "count_refused",
            "delivery.counts",
            "a refused message raised",
        ),
        ("count_nothing", "delivery.counts", "did not raise"),
        ("deliver_ahead", "delivery.true", "it overstated"),
        ("recall_in_vain", "recall.send", "is corrupt at byte"),
        ("on_a_bus", "capabilities.agree", "NO_BUS"),
        ("sigpipe", "lost.sending", "SIGPIPE"),
        (
            "no_reason",
            "address.malformed",
            "without writing its reason",
        ),
    ] {
        fixture.catches(fault, case, symptom, "180");
    }
}

#[test]
fn a_missed_wakeup_is_caught() {
    Fixture::new().catches(
        "miss_wakeup",
        "wakeup.message",
        "never became readable",
        "15",
    );
}

#[test]
fn work_left_for_housekeeping_is_caught() {
    Fixture::new().catches("never_pending", "short.other_work", "a message", "15");
}

#[test]
fn a_delivery_that_is_never_confirmed_is_caught() {
    Fixture::new().catches("never_deliver", "delivery.unaided", "to reach `sent`", "15");
}

#[test]
fn a_hidden_loss_is_caught() {
    Fixture::new().catches("hide_loss", "disconnect.others", "waited", "15");
}

#[test]
fn a_hang_is_ended() {
    let fixture = Fixture::new();
    fixture.catches("hang", "send.order", "a call hung", "5");
    let fault = [("POLYRAIL_FAULTY_FAULT", "hang_on_start")];
    fixture.refuses(
        &["./libpolyrail_faulty.so", "--timeout=1"],
        &fault,
        "a call hung",
    );
}

#[test]
fn a_module_is_found_by_name_and_a_failure_prints_its_rule() {
    let fixture = Fixture::new();
    let variables = [
        ("POLYRAIL_PLUGIN_PATH", "."),
        ("POLYRAIL_FAULTY_FAULT", "repeat"),
    ];
    let output = fixture.check(&["faulty", "--case=send.order"], &variables);
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(
        said.contains("FAIL  faulty/unix  send.order: message 18 arrived twice"),
        "{said}"
    );
    assert!(said.contains("rule: Messages arrive intact, exactly once and in order."));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_check_that_did_not_run_never_passes() {
    let fixture = Fixture::new();
    let file = "./libpolyrail_faulty.so";
    assert_eq!(fixture.report("none", &["--case=atomic."])["passed"], false);
    fs::write(fixture.0.path().join("libpolyrail_tcp.so"), "").unwrap();
    fs::write(fixture.0.path().join("faulty.so"), "").unwrap();
    for (arguments, variable, reason) in [
        (
            &[file][..],
            ("POLYRAIL_DEVICES", "^unix"),
            "POLYRAIL_DEVICES",
        ),
        (&[file], ("POLYRAIL_MODULES", "shm"), "POLYRAIL_MODULES"),
        (
            &[file],
            ("POLYRAIL_FAULTY_FAULT", "crash_on_start"),
            "crashed",
        ),
        (
            &[file],
            ("POLYRAIL_FAULTY_MAX_PAYLOAD", "1"),
            "set it from 512",
        ),
        (
            &["fauly"],
            ("POLYRAIL_PLUGIN_PATH", "."),
            "did you mean \"faulty\"",
        ),
    ] {
        fixture.refuses(arguments, &[variable], reason);
    }
    for (arguments, reason) in [
        (&[file, "--case=sned"][..], "no case starts with"),
        (
            &[file, "--peer=eth9"],
            "no usable, allowed device named eth9",
        ),
        (&["./libpolyrail_tcp.so"], "it is rejected"),
        (&["./libpolyrail_gone.so"], "No such file"),
        (&["faulty.so"], "is named libpolyrail_<name>.so"),
        (&["shm,tcp"], "one module"),
    ] {
        fixture.refuses(arguments, &[], reason);
    }
}
