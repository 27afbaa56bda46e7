use polyrail_config::{Kind, Setting};

use super::*;

const ACME: &[Setting] = &[
    Setting::new("ring_size", Kind::Size, "4k", "Bytes in a ring."),
    Setting::new("fast", Kind::Bool, "no", "Go fast."),
];

#[test]
fn a_module_finds_the_values_given_before_it_loaded() {
    let machine = Machine::with_site_file("[Acme]\nfast = TRUE\nring-size = \"8k\"");
    let mut config = machine.load(&[("POLYRAIL_ACME_RING_SIZE", "1m")]).unwrap();
    for _ in 0..2 {
        config.declare("acme", ACME).unwrap();
        assert!(config.bool("acme.fast"));
        assert_eq!(config.size("acme.ring_size"), Some(1 << 20));
        assert_eq!(origin(&config, "acme.ring_size"), "POLYRAIL_ACME_RING_SIZE");
    }
    assert_eq!((config.warnings(), config.unused()), (vec![], vec![]));
}

#[test]
fn keys_are_judged_only_once_their_module_has_declared() {
    let machine = Machine::with_site_file("acme.ringsize = 1\nib.anything = 1\ntcp2.port = 1");
    let mut config = machine.load(&[("POLYRAIL_CUDA_IPC", "no")]).unwrap();
    config.note_module("tcp2");
    assert_eq!(config.warnings(), [""; 0]);
    let reasons: Vec<_> = config
        .unused()
        .into_iter()
        .map(|unused| unused.reason)
        .collect();
    assert_eq!(
        reasons,
        ["acme", "cuda", "ib", "tcp2"].map(|name| format!("no module {name} is loaded"))
    );

    config.declare("acme", ACME).unwrap();
    assert_says(
        config.warnings().join("\n"),
        &[":1: acme.ringsize", "did you mean acme.ring_size?"],
    );
}

#[test]
fn a_bad_value_fails_the_declaration_and_changes_nothing() {
    let mut config = Config::defaults();
    config.set("acme.fast", "very").unwrap();
    assert_says(
        config.declare("acme", ACME).unwrap_err(),
        &["acme.fast", "very", "true or false"],
    );
    assert!(config.entry("acme.ring_size").is_none());
    config.set("acme.fast", "on").unwrap();
    config.declare("acme", ACME).unwrap();
}

#[test]
fn unworkable_declarations_are_refused() {
    for (module, setting, cause) in [
        (
            "acme",
            Setting::new("depth", Kind::Integer, "deep", ""),
            "default",
        ),
        ("acme", Setting::new("a b", Kind::Text, "", ""), "name"),
        (
            "plugin",
            Setting::new("path", Kind::Text, "", ""),
            "clashes with plugin_path",
        ),
    ] {
        let error = Config::defaults().declare(module, &[setting]).unwrap_err();
        assert!(matches!(error, ConfigError::Declaration { .. }));
        assert_says(error, &[cause]);
    }
}
