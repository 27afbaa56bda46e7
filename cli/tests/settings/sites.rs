//! A start as a site's users meet it: what is opened, and what is said when something is missing.

use polyrail_testkit::{Ended, Limited, Prefix};
use tempfile::TempDir;

use super::*;

/// Two workers that exchange a message, on loopback.
fn meet(variables: &[(&str, &str)]) -> Ended {
    let mut command = Command::new(PROGRAM);
    command
        .arg("lanes")
        .env_clear()
        .env("UCX_NET_DEVICES", "lo");
    command.envs(variables.iter().copied()).ends_within(120)
}

fn warnings(ended: &Ended) -> Vec<&str> {
    ended
        .text
        .lines()
        .filter(|line| line.contains("WARN"))
        .collect()
}

#[track_caller]
fn assert_warns_once(variables: &[(&str, &str)], parts: &[&str]) {
    let ended = meet(variables);
    let is_right =
        matches!(warnings(&ended)[..], [only] if parts.iter().all(|it| only.contains(it)));
    assert!(ended.status.success() && is_right, "{}", ended.text);
}

/// The C example, built into `folder` so that it needs a library which is gone.
fn plugin_without_its_library(folder: &Path) {
    let script = "echo 'int x;' | cc -shared -fPIC -xc - -o libgone.so
        cc -shared -fPIC -I$0/plugin-api/include $0/examples/plugin-c/cuds.c \
            -o libpolyrail_cuds.so -Wl,--no-as-needed -L. -lgone
        rm libgone.so";
    let mut build = Command::new("sh");
    build
        .args(["-ec", script])
        .arg(in_repository(""))
        .current_dir(folder)
        .succeeds_within(300);
}

#[test]
fn what_the_user_chose_draws_no_warning() {
    for variables in [
        ("UCX_TLS", "all"),
        ("UCX_TLS", "tcp"),
        ("UCX_SHM_DEVICES", "^memory"),
    ] {
        let ended = meet(&[variables]);
        assert!(
            ended.status.success() && warnings(&ended).is_empty(),
            "{}",
            ended.text
        );
    }
}

#[test]
fn a_named_transport_that_cannot_start_draws_one_warning() {
    assert_warns_once(
        &[("UCX_TLS", "ib,sm")],
        &["UCX_TLS", "rc and ud", "not installed"],
    );
    let quiet = meet(&[("UCX_TLS", "ib,sm"), ("UCX_WARN_INVALID_CONFIG", "n")]);
    assert_eq!(warnings(&quiet), [""; 0]);
}

#[test]
fn a_plugin_that_lacks_a_library_draws_one_warning_unless_it_is_excluded() {
    let folder = TempDir::new().unwrap();
    plugin_without_its_library(folder.path());
    let with = |transports| {
        [
            ("POLYRAIL_PLUGIN_PATH", folder.path().to_str().unwrap()),
            ("UCX_TLS", transports),
        ]
    };
    assert_warns_once(&with("all"), &["libgone.so", "LD_LIBRARY_PATH"]);
    assert_warns_once(&with("cuds,sm"), &["UCX_TLS", "libgone.so"]);
    assert_eq!(warnings(&meet(&with("sm"))), [""; 0]);
}

#[test]
fn a_start_with_no_transport_fails_unless_self_was_asked_for() {
    let folder = TempDir::new().unwrap();
    for (transports, starts) in [
        ("rc", false),
        ("^sm,tcp", false),
        ("self,rc", false),
        ("self", true),
    ] {
        let mut save = Command::new(PROGRAM);
        save.args(["lanes", "--save"])
            .arg(folder.path().join(transports));
        let ended = save.env_clear().env("UCX_TLS", transports).ends_within(120);
        assert_eq!(ended.status.success(), starts, "{}", ended.text);
        assert_eq!(
            ended.text.contains("no transport is left"),
            !starts,
            "{}",
            ended.text
        );
    }
}

#[test]
fn a_required_module_must_open_a_device() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let ended = meet(&[
        ("UCX_TCP_PORT_RANGE", &port),
        ("POLYRAIL_MODULES_REQUIRED", "tcp"),
    ]);
    let says =
        ended.text.contains("none of its devices opens") && ended.text.contains("tcp.port_range");
    assert!(!ended.status.success() && says, "{}", ended.text);
}

#[test]
fn local_peers_on_tcp_draw_a_warning() {
    let variables = [("POLYRAIL_SHM_DIRECTORY", "/no/such/folder")];
    let ended = meet(&variables);
    let says = |line: &&str| line.contains("using tcp to a peer on this machine because shm");
    assert_eq!(
        warnings(&ended).into_iter().filter(says).count(),
        1,
        "{}",
        ended.text
    );
}

#[test]
fn the_log_goes_to_the_file_that_is_named() {
    let folder = TempDir::new().unwrap();
    let template = folder.path().join("%e.log");
    let ended = meet(&[
        ("UCX_LOG_FILE", template.to_str().unwrap()),
        ("UCX_TSL", "sm"),
    ]);
    assert_eq!(warnings(&ended), [""; 0]);
    let log = fs::read_to_string(folder.path().join("polyrail.log")).unwrap();
    assert!(log.contains("did you mean UCX_TLS"), "{log}");
    assert_warns_once(&[("UCX_LOG_FILE", "/no/such/folder/log")], &["log_file"]);
}

#[test]
#[ignore = "needs every plugin built: cargo xtask test plugin-files"]
fn a_plugin_with_no_allowed_transport_is_never_loaded() {
    let names = Vec::from_iter(plugins().into_iter().map(|it| it.0));
    let prefix = Prefix::with(&Vec::from_iter(names.iter().map(String::as_str)));
    let loaded = |transports| {
        let mut command = prefix.polyrail("modules");
        let text = command
            .env("UCX_TLS", transports)
            .env("LD_DEBUG", "files")
            .succeeds_within(120);
        let runs = |name: &&String| {
            let file = format!("libpolyrail_{name}.so");
            text.lines()
                .any(|line| line.contains("calling init") && line.ends_with(&file))
        };
        Vec::from_iter(names.iter().filter(runs).cloned())
    };
    assert_eq!(loaded("sm,self"), ["shm"]);
    assert_eq!(loaded("rc,tcp"), ["tcp", "ib"]);
    assert!(!loaded("^ib").contains(&"ib".to_owned()));
}

#[test]
#[ignore = "needs libucp built: cargo xtask test plugin-files"]
fn the_prefixs_ucx_conf_is_read_and_the_working_directorys_is_not() {
    let prefix = Prefix::with(&[]);
    fs::create_dir_all(prefix.path("etc/ucx")).unwrap();
    fs::write(prefix.path("etc/ucx/ucx.conf"), "UCX_MAX_RNDV_RAILS=3").unwrap();
    fs::write(prefix.path("bin/ucx.conf"), "UCX_MAX_RNDV_RAILS=5").unwrap();
    let text = prefix
        .polyrail("config")
        .current_dir(prefix.path("bin"))
        .succeeds_within(120);
    let row = text
        .lines()
        .find(|row| row.starts_with("rails.max"))
        .unwrap();
    assert!(
        row.contains(" 3 ") && row.contains("etc/ucx/ucx.conf:1"),
        "{row}"
    );
}
