use serde_json::json;
use tempfile::TempDir;

use super::*;

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

#[test]
fn modules_gives_a_state_a_reason_and_a_path() {
    let dir = TempDir::new().unwrap();
    let file = dir
        .path()
        .canonicalize()
        .unwrap()
        .join("libpolyrail_acme.so");
    fs::write(&file, "").unwrap();
    let variables = [
        ("POLYRAIL_PLUGIN_PATH", dir.path().to_str().unwrap()),
        ("POLYRAIL_MODULES", "^tcp"),
    ];
    let modules = json("modules", &variables);
    let acme = find(&modules, "name", "acme");
    assert_eq!(
        (&acme["state"], &acme["path"]),
        (&json!("rejected"), &json!(file))
    );
    assert_eq!(find(&modules, "name", "ib")["state"], "unavailable");
    assert_eq!(
        find(&modules, "name", "tcp"),
        &json!({
            "name": "tcp",
            "state": "disabled",
            "reason": "left out by modules = \"^tcp\", from POLYRAIL_MODULES",
            "path": null,
        })
    );
    let table = polyrail(&["modules"], &variables).stdout;
    let row = text(&table)
        .lines()
        .find(|row| row.starts_with("acme"))
        .unwrap();
    assert!(
        row.contains("rejected") && row.ends_with(acme["reason"].as_str().unwrap()),
        "{row}"
    );
}

#[test]
fn a_program_finds_the_plugins_of_its_own_prefix() {
    let prefix = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = |name: &str| prefix.path().join(name);
    fs::create_dir(path("bin")).unwrap();
    fs::create_dir_all(path("lib/polyrail")).unwrap();
    fs::hard_link(PROGRAM, path("bin/polyrail")).unwrap();
    fs::write(path("lib/polyrail/libpolyrail_acme.so"), "").unwrap();
    std::os::unix::fs::symlink("bin/polyrail", path("link")).unwrap();
    let output = Command::new(path("link"))
        .arg("modules")
        .env_clear()
        .output()
        .unwrap();
    assert!(
        text(&output.stdout).contains("lib/polyrail/libpolyrail_acme.so"),
        "{output:?}"
    );
}

#[test]
fn a_missing_required_module_fails_after_the_table() {
    let output = polyrail(&["modules"], &[("POLYRAIL_MODULES_REQUIRED", "gni")]);
    assert_eq!(output.status.code(), Some(1));
    assert!(text(&output.stdout).starts_with("MODULE"));
    assert!(text(&output.stderr).contains("gni is in modules.required"));
}

#[test]
fn config_gives_values_origins_and_what_has_no_effect() {
    let dir = TempDir::new().unwrap();
    let file = dir.path().join("job.toml");
    fs::write(&file, "\u{feff}[Rails]\r\nmax = 3\r\n").unwrap();
    let variables = [
        ("POLYRAIL_CONFIG", file.to_str().unwrap()),
        ("UCX_RNDV_THRESH", "64k"),
        ("UCX_DC_MLX5_NUM_DCI", "1"),
    ];
    let config = json("config", &variables);
    let shown = |key| {
        ["value", "origin"].map(|field| {
            find(&config["settings"], "key", key)[field]
                .as_str()
                .unwrap()
        })
    };
    assert_eq!(shown("rails.max"), ["3", &format!("{}:2", file.display())]);
    assert_eq!(shown("rendezvous.threshold"), ["64 KiB", "UCX_RNDV_THRESH"]);
    assert_eq!(shown("log"), ["warn", "default"]);
    assert_eq!(
        find(&config["no_effect"], "key", "UCX_DC_MLX5_NUM_DCI")["value"],
        "1"
    );

    let table = polyrail(&["config"], &variables).stdout;
    assert!(
        text(&table)
            .lines()
            .any(|row| row.starts_with("UCX_DC_MLX5_NUM_DCI") && row.contains("no effect"))
    );
}

#[test]
fn slips_are_warned_of_and_bad_values_fail() {
    let output = polyrail(
        &["config"],
        &[("POLYRAIL_MODULS", "x"), ("UCX_TLS", "^tpc")],
    );
    assert!(output.status.success());
    for advice in ["did you mean POLYRAIL_MODULES?", "did you mean \"tcp\"?"] {
        assert!(text(&output.stderr).contains(advice), "{output:?}");
    }
    let output = polyrail(&["config"], &[("POLYRAIL_RAILS_MAX", "many")]);
    assert_eq!(output.status.code(), Some(1));
    assert!(text(&output.stderr).starts_with("polyrail: POLYRAIL_RAILS_MAX: rails.max cannot be"));
}

#[test]
fn config_hides_a_pasted_key_but_not_the_name_of_its_file() {
    let bare = format!("MC4CAQAwBQYDK2VwBCIEI{}", "secret".repeat(8));
    let pem = format!("-----BEGIN PRIVATE KEY-----\n{bare}\n-----END PRIVATE KEY-----");
    let encoded = format!("LS0tLS1CRUdJTiBQUklWQVRFIEtFWS0tLS0t\n{bare}");
    let after_a_preamble = format!("QmFnIEF0dHJpYnV0ZXMK{encoded}");
    let path = format!("/run/{}key", "secrets/".repeat(9));
    for value in [&bare, &pem, &encoded, &after_a_preamble, &path] {
        for arguments in [&["config"][..], &["config", "--json"]] {
            let output = polyrail(arguments, &[("POLYRAIL_TLS_KEY", value)]);
            let both = [text(&output.stdout), text(&output.stderr)].concat();
            assert_eq!(both.contains("secret"), *value == path, "{both}");
            assert_eq!(both.contains("a pasted key"), *value != path, "{both}");
        }
    }
}

#[test]
fn an_error_does_not_quote_a_key_that_was_pasted_in_the_wrong_setting() {
    let key = format!("MC4CAQAwBQYDK2VwBCIEI{}", "secret".repeat(8));
    let output = polyrail(&["config"], &[("POLYRAIL_RAILS_MAX", &key)]);
    let error = text(&output.stderr);
    assert!(error.contains("rails.max cannot be") && !error.contains("secret"));
}
