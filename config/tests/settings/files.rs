use std::path::PathBuf;

use super::*;

#[test]
fn the_example_file_is_valid() {
    let config = Machine::with_site_file(include_str!("../../polyrail.toml"))
        .load(&[])
        .unwrap();
    assert_eq!(config.warnings(), [""; 0]);
    assert_eq!(config.unused(), []);
    assert_eq!(shown(&config, "modules"), "^gni");
    assert_eq!(config.names("modules.required"), ["shm", "tcp"]);
    assert_eq!(config.policy().ceilings().len(), 3);
}

#[test]
fn each_layer_wins_over_those_before_it() {
    let machine = Machine::new();
    let check = |variables: &[(&str, &str)], rails: u64, from: &str| {
        let config = machine.load(variables).unwrap();
        assert_eq!(
            (
                config.integer("rails.max"),
                origin(&config, "rails.max").as_str()
            ),
            (rails, from)
        );
        config
    };
    check(&[], 2, "default");
    let files = [
        "etc/polyrail.toml",
        "etc/conf.d/10-a.toml",
        "etc/conf.d/20-b.toml",
        "home/.config/polyrail/polyrail.toml",
    ];
    machine.write("etc/conf.d/30-c.toml.bak", "not read");
    for (rails, name) in (3..).zip(files) {
        let path = machine.write(name, format!("# rails\n[rails]\nmax = {rails}\n"));
        check(&[], rails, &format!("{path}:3"));
    }
    let xdg = machine.write("xdg/polyrail/polyrail.toml", "rails = { max = 7 }");
    check(
        &[("XDG_CONFIG_HOME", &machine.path("xdg"))],
        7,
        &format!("{xdg}:1"),
    );

    let job = machine.write("job.toml", "\nrails.max = 8");
    let variables = [
        ("POLYRAIL_CONFIG", job.as_str()),
        ("UCX_MAX_RNDV_RAILS", "9"),
        ("POLYRAIL_RAILS_MAX", "10"),
    ];
    check(&variables[..1], 8, &format!("{job}:2"));
    check(&variables[..2], 9, "UCX_MAX_RNDV_RAILS");
    let mut config = check(&variables, 10, "POLYRAIL_RAILS_MAX");
    config.set("rails.max", "11").unwrap();
    assert_eq!(config.integer("rails.max"), 11);
    assert_eq!(origin(&config, "rails.max"), "the program");
    assert_eq!(config.warnings(), [""; 0]);
}

#[test]
fn files_work_as_people_save_them() {
    for text in [
        "modules = \"shm,tcp\"\nlog = \"info\"",
        "\u{feff}modules = \"shm, tcp\"\r\nlog = 'info'\r\n",
        "MODULES = \" SHM , Tcp, \"\nLog = \"INFO\"",
        "modules = [\"shm\", \"TCP\",]\nlog = \"info\" # why",
        "log = \"info\"\n[Modules]\nAllow = \"shm tcp\"",
    ] {
        let config = Machine::with_site_file(text).load(&[]).unwrap();
        assert_eq!(
            [shown(&config, "modules"), shown(&config, "log")],
            ["shm,tcp", "info"],
            "{text}"
        );
    }
}

#[test]
fn a_fault_names_the_file_the_line_and_the_cause() {
    let faults: [(&[u8], &str); 12] = [
        (b"\n# old\rlog = 'info'\r", "CR alone"),
        (b"\nlog =\xc2\xa0'info'", "at '\\u{a0}'"),
        (b"\ndevices = ''", "write all or none"),
        (b"\nlog = info\n", "quotes"),
        (b"\r\nlog = \"info\r\n", "not valid TOML"),
        (b"\xef\xbb\xbf\nlog = \"inof\"", "did you mean \"info\"?"),
        (b"[rails]\nmax = -1", "a whole number"),
        (b"[rails]\nmax = [1, 2]", "not an array"),
        (b"log = \"info\"\nLOG = \"warn\"", "already set"),
        (
            b"modules = \"shm\"\nmodules.required = \"shm\"",
            "under [modules]",
        ),
        (
            b"modules = \"shm\"\n[modules]\nrequired = \"shm\"",
            "under [modules]",
        ),
        (b"\n# caf\xe9", "UTF-8"),
    ];
    for (text, cause) in faults {
        let machine = Machine::with_site_file(text);
        let place = format!("{}:2: ", machine.path("etc/polyrail.toml"));
        assert_says(machine.load(&[]).unwrap_err(), &[&place, cause]);
    }
}

#[test]
fn a_named_file_must_exist_and_be_small() {
    let machine = Machine::new();
    let load = |path: &str| machine.load(&[("POLYRAIL_CONFIG", path)]).unwrap_err();
    assert_says(
        load(&machine.path("gone.toml")),
        &["gone.toml", "No such file"],
    );
    assert_says(load("/dev/zero"), &["larger than 64 KiB"]);
}

#[test]
fn paths_in_a_file_are_relative_to_it() {
    let machine = Machine::with_site_file("plugin_path = \"plugins, /a:/b\"");
    let expected = [machine.path("etc/plugins").as_str(), "/a", "/b"].map(PathBuf::from);
    assert_eq!(machine.load(&[]).unwrap().paths("plugin_path"), expected);
}

#[test]
fn an_empty_variable_is_unset() {
    assert_eq!(
        shown(&from_variables(&[("POLYRAIL_MODULES", "")]), "modules"),
        "all"
    );
}

#[test]
fn slips_are_reported_with_the_nearest_name() {
    for (text, advice) in [
        ("transport = \"tcp\"", "did you mean transports?"),
        ("threshold = 1", "did you mean rendezvous.threshold?"),
        (
            "[rendevous]\nthreshold = 1",
            "did you mean rendezvous.threshold?",
        ),
        ("[rails]\nmaximum = 1", "did you mean rails.max?"),
        (
            "[rails]\nlog = \"info\"",
            "log, which goes above the first [table]",
        ),
        ("[cdua]\nipc = true", "did you mean cuda.ipc?"),
    ] {
        let warnings = Machine::with_site_file(text).load(&[]).unwrap().warnings();
        assert_says(warnings.join("\n"), &["polyrail.toml:", advice]);
    }
    for (name, meant) in [
        ("POLYRAIL_MODULE", "POLYRAIL_MODULES"),
        ("POLYRAIL_PLUGINS_PATH", "POLYRAIL_PLUGIN_PATH"),
        ("POLYRAIL_LOG_LEVEL", "POLYRAIL_LOG"),
        ("POLYRAIL_CONFIG_FILE", "POLYRAIL_CONFIG"),
    ] {
        let warning = format!("{name}: no such variable; did you mean {meant}?");
        assert_eq!(from_variables(&[(name, "x")]).warnings(), [warning]);
    }
    assert_says(
        Config::defaults().set("rail.max", "1").unwrap_err(),
        &["did you mean rails.max?"],
    );
    // A vendor's module may be spelt much like one of Polyrail's.
    Config::defaults().set("sim.network", "a").unwrap();
}
