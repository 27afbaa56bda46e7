//! `polyrail lanes`, `doctor`, `tune` and `perf --soak`.

use polyrail_testkit::{Ended, Limited};
use serde_json::Value;
use std::{fs, path::Path, process::Command};

/// Runs the command in `folder`, with only these variables and loopback.
fn polyrail(folder: &Path, arguments: &str, variables: &[(&str, &str)]) -> Ended {
    let mut command = Command::new(env!("CARGO_BIN_EXE_polyrail"));
    command
        .args(arguments.split(' '))
        .current_dir(folder)
        .env_clear();
    command
        .env("POLYRAIL_DEVICES", "lo")
        .envs(variables.iter().copied());
    command.ends_within(300)
}

#[track_caller]
fn json(folder: &Path, arguments: &str, variables: &[(&str, &str)]) -> Value {
    let quiet = [variables, &[("POLYRAIL_LOG", "error")]].concat();
    let Ended { status, text } = polyrail(folder, &format!("{arguments} --json"), &quiet);
    assert!(status.success(), "{text}");
    serde_json::from_str(&text).unwrap_or_else(|_| panic!("{text}"))
}

#[track_caller]
fn assert_fails(ended: Ended, cause: &str) {
    assert!(
        ended.status.code() == Some(1) && ended.text.contains(cause),
        "{}",
        ended.text
    );
}

/// The field of each object of an array.
fn column<'a>(array: &'a Value, field: &str) -> Vec<&'a str> {
    let objects = array.as_array().unwrap().iter();
    objects
        .map(|object| object[field].as_str().unwrap())
        .collect()
}

#[test]
fn lanes_names_the_winner_the_protocols_and_the_losers() {
    let folder = tempfile::tempdir().unwrap();
    let local = json(folder.path(), "lanes", &[]);
    assert_eq!(column(&local["lanes"], "transport"), ["shm"]);
    assert_eq!(column(&local["protocols"], "protocol")[0], "eager");
    let losers = column(&local["rejected"], "device");
    assert!(losers.contains(&"lo"), "{local:#}");
    assert_fails(
        polyrail(folder.path(), "lanes --remote", &[]),
        "no transport leads",
    );
    assert_fails(
        polyrail(
            folder.path(),
            "lanes --remote",
            &[("POLYRAIL_DEVICES", "memory")],
        ),
        "left out by devices",
    );
}

#[test]
fn lanes_reads_a_saved_address_and_refuses_a_damaged_one() {
    let folder = tempfile::tempdir().unwrap();
    let (here, file) = (folder.path(), folder.path().join("peer"));
    let saved = polyrail(here, "lanes --save peer", &[("POLYRAIL_TRANSPORTS", "tcp")]);
    assert!(saved.status.success());
    assert_fails(
        polyrail(here, "lanes --save peer", &[]),
        "cannot create peer",
    );
    assert_eq!(
        column(
            &json(here, "lanes --address peer", &[])["lanes"],
            "transport"
        ),
        ["tcp"]
    );

    let mut bytes = fs::read(&file).unwrap();
    bytes[20] ^= 1;
    fs::write(file, bytes).unwrap();
    assert_fails(polyrail(here, "lanes --address peer", &[]), "damaged");
}

/// Makes `folder` hold files that pass for these modules, as long as nothing runs them.
fn pretend_installed(folder: &Path, modules: &[&str]) {
    for module in modules {
        let script = "echo \"void polyrail_plugin_$0_v1(void) {}\" | cc -shared -fPIC -xc - -o libpolyrail_$0.so";
        let mut build = Command::new("sh");
        build
            .args(["-ec", script, module])
            .current_dir(folder)
            .succeeds_within(300);
    }
}

#[test]
fn lanes_promises_only_what_an_installed_module_drives() {
    let folder = tempfile::tempdir().unwrap();
    let transports = |ids: &str| {
        let nic = format!(r#"<pci busid="0000:01:00.0" class="0x020000" {ids}/>"#);
        let machine = format!(r#"<system><cpu numaid="0">{nic}</cpu></system>"#);
        fs::write(folder.path().join("machine.xml"), machine).unwrap();
        let variables = [("POLYRAIL_DEVICES", "all"), ("POLYRAIL_PLUGIN_PATH", ".")];
        let text = polyrail(folder.path(), "lanes --from machine.xml --json", &variables).text;
        let report: Value = serde_json::Deserializer::from_str(&text)
            .into_iter()
            .next()
            .unwrap()
            .unwrap();
        column(&report["lanes"], "transport").concat()
    };
    let nics = [
        r#"vendor="0x15b3""#,
        r#"vendor="0x17db""#,
        r#"vendor="0x1d0f" device="0xefa1""#,
    ];
    assert_eq!(nics.map(transports), ["tcp", "tcp", ""]);
    pretend_installed(folder.path(), &["ib"]);
    assert_eq!(nics.map(transports), ["rc", "tcp", ""]);
    pretend_installed(folder.path(), &["ofi"]);
    assert_eq!(nics.map(transports), ["rc", "ofi", "ofi"]);
}

#[test]
fn lanes_gives_each_gpu_of_another_machine_its_own_nic() {
    let folder = tempfile::tempdir().unwrap();
    let switch = |bus| {
        format!(
            r#"<pci busid="0000:{bus}0:00.0" class="0x060400" link_speed="16 GT/s" link_width="16">
                <pci busid="0000:{bus}1:00.0" class="0x030200" link_speed="16 GT/s" link_width="16"/>
                <pci busid="0000:{bus}2:00.0" class="0x020700" link_speed="16 GT/s" link_width="16"/>
            </pci>"#
        )
    };
    let switches = switch(1) + &switch(2);
    let machine = format!(r#"<system version="1"><cpu numaid="0">{switches}</cpu></system>"#);
    fs::write(folder.path().join("machine.xml"), machine).unwrap();
    pretend_installed(folder.path(), &["ib", "cuda"]);
    let variables = [("POLYRAIL_DEVICES", "all"), ("POLYRAIL_PLUGIN_PATH", ".")];
    let nics = [0, 1].map(|gpu| {
        let arguments = format!("lanes --from machine.xml --gpu {gpu}");
        let report = json(folder.path(), &arguments, &variables);
        let nearest = report["lanes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|lane| lane["distance"] == "PIX");
        nearest.unwrap_or_else(|| panic!("{report:#}"))["device"].clone()
    });
    assert_ne!(nics[0], nics[1]);
    let across = "lanes --from machine.xml --gpu 0 --peer-gpu 1";
    let report = json(folder.path(), across, &variables);
    let mut bulk = report["lanes"].as_array().unwrap().clone();
    bulk.retain(|lane| lane["roles"].to_string().contains("bulk"));
    let ends = Vec::from_iter(bulk.iter().map(|it| [&it["device"], &it["remote_device"]]));
    assert_eq!(ends, [[&nics[0], &nics[1]]], "{report:#}");
    assert!(report["protocols"].to_string().contains("rendezvous-get"));
    for (arguments, words) in [
        (
            "--from machine.xml --gpu 0 --peer-gpu 2",
            "there is no GPU 2",
        ),
        (
            "--gpu 0 --peer-gpu 1",
            "--peer-gpu needs --remote or --from",
        ),
    ] {
        assert_fails(
            polyrail(folder.path(), &format!("lanes {arguments}"), &[]),
            words,
        );
    }
    assert_fails(
        polyrail(folder.path(), "lanes --from machine.xml", &[]),
        "left out by devices = \"lo\"",
    );
    let bare = r#"<system version="1"><cpu numaid="0"/></system>"#;
    fs::write(folder.path().join("bare.xml"), bare).unwrap();
    assert_fails(
        polyrail(folder.path(), "lanes --from bare.xml", &[]),
        "bare.xml has no NIC",
    );
    assert_fails(
        polyrail(folder.path(), "lanes --from machine.xml --gpu 2", &[]),
        "GPU",
    );
}

#[test]
fn doctor_names_what_is_wrong_and_ends_with_transfers() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libpolyrail_vendor.so"), "not a library").unwrap();
    let variables = [
        ("POLYRAIL_PLUGIN_PATH", folder.path().to_str().unwrap()),
        ("UCX_ZCOPY_THRESH", "1"),
    ];
    let Ended { text, .. } = polyrail(folder.path(), "doctor", &variables);
    for finding in ["vendor", "UCX_ZCOPY_THRESH has no effect", "8 MiB over shm"] {
        assert!(text.contains(finding), "{text}");
    }
    assert!(
        text.lines().last().unwrap().contains("8 MiB over tcp"),
        "{text}"
    );
    let findings = json(folder.path(), "doctor", &[]);
    assert!(!column(&findings, "level").contains(&"broken"));

    let nothing = [("POLYRAIL_MODULES", "none")];
    assert_fails(
        polyrail(folder.path(), "doctor", &nothing),
        "no transport is left",
    );
    let bad = [("POLYRAIL_RAILS_MAX", "many")];
    assert_fails(
        polyrail(folder.path(), "doctor", &bad),
        "POLYRAIL_RAILS_MAX",
    );
}

#[test]
fn tune_writes_settings_that_load_and_keeps_an_existing_file() {
    let folder = tempfile::tempdir().unwrap();
    let (here, file) = (folder.path(), folder.path().join("polyrail-tuned.toml"));
    let tuned = polyrail(here, "tune", &[]);
    assert!(tuned.status.success(), "{}", tuned.text);
    let written = fs::read_to_string(&file).unwrap();
    assert!(written.contains("costs.copy = "), "{written}");
    let shown = polyrail(
        here,
        "config",
        &[("POLYRAIL_CONFIG", file.to_str().unwrap())],
    )
    .text;
    let settings = written.lines().filter(|line| line.contains(" = ")).count();
    assert_eq!(
        shown.matches("polyrail-tuned.toml:").count(),
        settings,
        "{shown}"
    );
    assert_fails(polyrail(here, "tune", &[]), "--force");
    assert_eq!(fs::read_to_string(file).unwrap(), written);
}

#[test]
fn costs_move_the_thresholds() {
    let protocols =
        |copy| json("/".as_ref(), "lanes", &[("POLYRAIL_COSTS_COPY", copy)])["protocols"].clone();
    assert_ne!(protocols("1 GiB"), protocols("100 GiB"));
}

#[test]
fn a_short_soak_passes_on_each_transport() {
    for transport in ["shm", "tcp"] {
        let samples = json(
            "/".as_ref(),
            "perf --soak 3s",
            &[("POLYRAIL_TRANSPORTS", transport)],
        );
        assert!(samples[9]["operations"].as_u64() > Some(0), "{samples}");
    }
}
