use super::*;

fn load(machine: &Machine, variables: &[(&str, &str)]) -> Config {
    let installed = ["ucx", "prefix"].map(|dir| machine.path(dir).into());
    Config::load_from(&machine.sources(variables).with_ucx_directories(installed)).unwrap()
}

#[test]
fn each_source_wins_over_those_before_it() {
    let machine = Machine::new();
    let custom = machine.path("custom");
    for file in ["ucx", "prefix", "home", "custom"] {
        let path = machine.write(
            &format!("{file}/ucx.conf"),
            format!("\nUCX_NET_DEVICES={file}"),
        );
        let config = load(&machine, &[("UCX_CONFIG_DIR", &custom)]);
        assert_eq!(shown(&config, "devices"), file);
        assert_eq!(origin(&config, "devices"), format!("{path}:2"));
        assert!(config.warnings().is_empty() && config.unused().is_empty());
    }
    machine.write("etc/polyrail.toml", "devices = 'own'");
    assert_eq!(shown(&load(&machine, &[]), "devices"), "own");
    let config = load(&machine, &[("UCX_NET_DEVICES", "job")]);
    assert_eq!(shown(&config, "devices"), "job");
}

#[test]
fn a_variable_hides_the_files_value_even_if_it_has_no_effect() {
    let machine = Machine::new();
    machine.write("ucx/ucx.conf", "UCX_NUM_EPS=64");
    let config = load(&machine, &[("UCX_NUM_EPS", "auto")]);
    assert_eq!(origin(&config, "peers.expected"), "default");
}

#[test]
fn a_file_is_read_as_people_save_it() {
    for text in [
        "\u{feff}UCX_NET_DEVICES=data0\r\n",
        "# Site\r; defaults\r  UCX_NET_DEVICES = data0 ; not mgmt0\r",
        "[site]\nucx_net_devices=\"data0\"  # quoted",
        "UCX_NET_DEVICES: data0",
        "UCX_NET_DEVICES=mgmt0\nUCX_NET_DEVICES=data0\nOTHER_UCX_NET_DEVICES=x",
        "[a]\nCPU vendor=*\nUCX_NET_DEVICES=data0\n[b]\nCPU model=Abacus\nUCX_NET_DEVICES=mgmt0",
        "[b]\nProduct name=Abacus\nUCX_NET_DEVICES=mgmt0\n[c]\nUCX_NET_DEVICES=data0",
    ] {
        let machine = Machine::new();
        machine.write("ucx/ucx.conf", text);
        let config = load(&machine, &[]);
        assert_eq!(shown(&config, "devices"), "data0", "{text:?}");
        assert_eq!(config.warnings(), [""; 0], "{text:?}");
    }
}

#[test]
fn a_bad_line_draws_a_warning_and_the_rest_holds() {
    for (line, cause) in [
        ("export UCX_TLS=tcp", "passed over"),
        ("[open", "passed over"),
        ("UCX_TSL=tcp", "UCX_TLS"),
    ] {
        let machine = Machine::new();
        machine.write("ucx/ucx.conf", format!("{line}\nUCX_NET_DEVICES=data0"));
        let config = load(&machine, &[]);
        assert_eq!(shown(&config, "devices"), "data0");
        assert_says(config.warnings().join("\n"), &["ucx.conf:1", cause]);
    }
}

#[test]
fn a_programs_file_is_read_and_its_absence_is_told() {
    let machine = Machine::new();
    let load = || Config::load_from(&machine.sources(&[]).with_ucx_file(machine.path("mine")));
    assert_says(
        load().unwrap().warnings().join("\n"),
        &["mine", "does not exist"],
    );
    machine.write("mine", "UCX_TLS=tcp");
    assert_eq!(shown(&load().unwrap(), "transports"), "tcp");
    machine.write("mine", vec![b'\n'; 2 << 20]);
    assert_says(load().unwrap_err(), &["1 MiB"]);
}
