//! What a vendor's plugin adds to the commands, and the names that `new-plugin` refuses.

use polyrail::{Config, Context, Worker};
use polyrail_testkit::{Limited, eventually};
use tempfile::TempDir;

use super::*;

/// A folder with the C example, built after this `sed` script has changed it.
fn example(change: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let script = "sed \"$1\" $0/examples/plugin-c/cuds.c |
        cc -shared -fPIC -I$0/plugin-api/include -xc - -o libpolyrail_cuds.so";
    let mut build = Command::new("sh");
    build
        .args(["-ec", script])
        .arg(in_repository(""))
        .arg(change);
    build.current_dir(&folder).succeeds_within(300);
    folder
}

#[test]
fn stat_shows_a_plugins_counter() {
    let folder = example("s/= self->blocked_sends;/= self->blocked_sends + 41;/");
    let mut config = Config::defaults();
    config
        .set("plugin_path", folder.path().to_str().unwrap())
        .unwrap();
    config.set("transports", "cuds").unwrap();
    let worker = Worker::new(&Context::with_config(config).unwrap()).unwrap();
    eventually("sleep", || !worker.progress() && worker.arm().unwrap());
    for (flags, expected) in [
        (&[][..], "blocked_sends  41"),
        (&["--json"], "\"blocked_sends\": 41"),
        (
            &["--prometheus"],
            "# TYPE polyrail_plugin_cuds_blocked_sends_total counter",
        ),
    ] {
        let mut stat = Command::new(PROGRAM);
        let text = stat
            .args(["stat", &std::process::id().to_string()])
            .args(flags)
            .succeeds_within(120);
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn doctor_runs_a_plugins_checks_even_if_it_cannot_start() {
    let folder = example("s/POLYRAIL_SEVERITY_OK/POLYRAIL_SEVERITY_BROKEN/");
    let variables = [
        ("POLYRAIL_PLUGIN_PATH", folder.path().to_str().unwrap()),
        ("POLYRAIL_TRANSPORTS", "cuds,shm"),
        ("POLYRAIL_CUDS_MAX_PAYLOAD", "1"),
    ];
    let output = polyrail(&["doctor", "--json"], &variables);
    let findings: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(find(&findings, "topic", "cuds")["level"], "broken");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn new_plugin_refuses_a_bad_name_and_writes_nothing() {
    let folder = TempDir::new().unwrap();
    let long = "a".repeat(33);
    let bad = ["", "Acme", "a-b", "../up", "9p", "a\"b", "$(x)", "é", &long];
    let taken = ["tcp", "rc", "sm", "all", "self", "rails", "abi"];
    for (names, cause) in [
        (&bad[..], "cannot be a plugin's name"),
        (&taken, "choose another name"),
    ] {
        for name in names {
            let mut command = Command::new(PROGRAM);
            command
                .args(["new-plugin", name, "--lang", "c"])
                .current_dir(&folder);
            let ended = command.ends_within(120);
            assert!(
                !ended.status.success() && ended.text.contains(cause),
                "{name}: {}",
                ended.text
            );
        }
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}
