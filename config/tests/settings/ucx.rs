use polyrail_config::{Kind, Setting};

use super::*;

#[test]
fn variables_reach_their_counterparts() {
    for (name, value, key, expected) in [
        ("UCX_TLS", "all", "transports", "all"),
        ("UCX_TLS", "SM, self,TCP", "transports", "shm,self,tcp"),
        ("UCX_TLS", "posix,sysv,cma", "transports", "shm"),
        (
            "UCX_TLS",
            "ib,cuda_copy,cuda_ipc",
            "transports",
            "rc,ud,cuda,rdmacm",
        ),
        ("UCX_TLS", "\\rc_verbs,ud:aux", "transports", "rc,ud,rdmacm"),
        ("UCX_TLS", "ugni,rocm,acme", "transports", "gni,rocm,acme"),
        ("UCX_TLS", "^ib,sm", "transports", "^rc,ud,shm,rdmacm"),
        ("UCX_TLS", "^cma,dc,cuda_ipc,posix", "transports", "all"),
        ("UCX_TLS", "^posix,sysv", "transports", "^shm"),
        (
            "UCX_NET_DEVICES",
            "mlx5_0:1,eth0",
            "devices",
            "mlx5_0:1,eth0",
        ),
        ("UCX_MODULES", "ib,rdmacm,cma", "modules", "shm,tcp,ib"),
        ("UCX_MODULES", "^cuda,knem", "modules", "^cuda"),
        ("UCX_MODULES", "all", "modules", "all"),
        ("UCX_RNDV_THRESH", "8K", "rendezvous.threshold", "8 KiB"),
        (
            "UCX_RNDV_THRESH",
            "intra:1k,inter:inf",
            "rendezvous.threshold",
            "inf",
        ),
        ("UCX_RNDV_SCHEME", "get_zcopy", "rendezvous.scheme", "get"),
        ("UCX_MAX_RNDV_RAILS", "4", "rails.max", "4"),
        ("UCX_NUM_EPS", "512", "peers.expected", "512"),
        ("UCX_LOG_LEVEL", "DATA", "log", "trace"),
    ] {
        let mut modified = Config::defaults();
        modified.set_ucx(&name[4..], value).unwrap();
        let read = from_variables(&[(name, value)]);
        assert_eq!(
            [shown(&read, key), shown(&modified, key)],
            [expected; 2],
            "{name}={value}"
        );
        assert_eq!(origin(&read, key), name);
    }
}

#[test]
fn a_prefixed_variable_wins_only_for_its_prefix() {
    let sources = Machine::new().sources(&[("UCX_TLS", "sm"), ("MPI_UCX_TLS", "tcp")]);
    let transports = |sources: Sources| shown(&Config::load_from(&sources).unwrap(), "transports");
    assert_eq!(transports(sources.clone().with_ucx_prefix("OSHMEM")), "shm");
    assert_eq!(transports(sources.with_ucx_prefix("MPI")), "tcp");
}

#[test]
fn a_setting_without_a_counterpart_is_accepted_and_listed() {
    let mut config = from_variables(&[("UCX_MEMTYPE_CACHE", "n"), ("UCX_RNDV_SCHEME", "rkey_ptr")]);
    config.set_ucx("UCX_ZCOPY_THRESH", "1k").unwrap();
    let names: Vec<_> = config
        .unused()
        .into_iter()
        .map(|unused| unused.name)
        .collect();
    assert_eq!(
        names,
        ["UCX_MEMTYPE_CACHE", "UCX_RNDV_SCHEME", "UCX_ZCOPY_THRESH"]
    );
    assert_eq!(config.warnings(), [""; 0]);
}

#[test]
fn a_bad_value_names_its_variable() {
    let error = Machine::new()
        .load(&[("UCX_RNDV_THRESH", "big")])
        .unwrap_err();
    assert_says(error, &["UCX_RNDV_THRESH", "big", "64k"]);
}

/// The value that a module's text setting would get, if any.
fn received(config: &mut Config, key: &str) -> String {
    let (module, name) = key.split_once('.').unwrap_or_default();
    if config.entry(key).is_none() {
        let setting = Setting {
            name: name.to_owned().into(),
            ..Setting::new("", Kind::Text, "unset", "")
        };
        config.declare(module, &[setting]).unwrap();
    }
    shown(config, key)
}

#[test]
fn values_are_read_as_ucx_reads_them_and_brought_into_range() {
    for (variables, key, expected) in [
        ("TLS=^cma", "shm.cma", "false"),
        ("TLS=posix,tcp", "shm.cma", "false"),
        ("TLS=sm", "shm.cma", "unset"),
        ("TLS=all", "cuda.ipc", "unset"),
        ("TLS=^cuda_ipc", "cuda.ipc", "false"),
        ("TLS=tcp,cuda_copy", "cuda.ipc", "false"),
        ("TLS=^rocm_ipc,ze", "rocm.ipc", "false"),
        ("TLS=^all", "transports", "all"),
        ("TLS=tcp,sockcm", "transports", "tcp"),
        ("TLS=tcp,^sm", "transports", "tcp"),
        ("MODULES=^cma", "shm.cma", "false"),
        (
            "NET_DEVICES=^mlx5_[9-11]:1",
            "devices",
            "^mlx5_9:1,mlx5_10:1,mlx5_11:1",
        ),
        ("NET_DEVICES=eth[,lo", "devices", "lo"),
        ("SHM_DEVICES=^memory", "local_devices", "^memory"),
        ("ACC_DEVICES=rocm_cpy", "gpu.modules", "rocm"),
        ("LOG_FILE=/Logs/%h.log", "log_file", "/Logs/%h.log"),
        ("LOG_FILE=stdout", "log_file", ""),
        ("RNDV_THRESH=-1", "rendezvous.threshold", "inf"),
        ("RNDV_THRESH=2kbytes", "rendezvous.threshold", "2 KiB"),
        ("RNDV_THRESH=1k,intra:2k", "rendezvous.threshold", "1 KiB"),
        ("MAX_RNDV_RAILS=0", "rails.max", "1"),
        ("MAX_RNDV_RAILS=inf", "rails.max", "64"),
        ("MAX_RNDV_RAILS=3rails", "rails.max", "3"),
        ("MAX_RNDV_RAILS=4 SINGLE_NET_DEVICE=y", "rails.max", "1"),
        ("NUM_EPS=inf", "peers.expected", "1"),
        ("BCOPY_BW=8Gbps", "costs.copy", "1 GiB"),
        (
            "TCP_PORT_RANGE=21000-21009",
            "tcp.port_range",
            "21000-21009",
        ),
        ("TCP_PORT_RANGE=0-100", "tcp.port_range", "any"),
        (
            "TCP_PORT_RANGE=60000-70000",
            "tcp.port_range",
            "60000-65535",
        ),
        ("TCP_AF_PRIO=inet6,inet", "tcp.ip_versions", "6,4"),
        (
            "TCP_SNDBUF=4m TCP_RCVBUF=1m",
            "tcp.socket_buffer",
            "4194304",
        ),
        (
            "TCP_KEEPIDLE=5s TCP_KEEPINTVL=1e0 TCP_KEEPCNT=3",
            "tcp.timeout",
            "8000000 us",
        ),
        ("TCP_KEEPIDLE=inf", "tcp.timeout", "inf"),
        ("TCP_USER_TIMEOUT=100ms", "tcp.timeout", "3000000 us"),
        ("TCP_SYN_CNT=3", "connect.timeout", "15 s"),
        ("IB_SL=1 RC_SL=2", "ib.service_level", "2"),
        ("RC_TIMEOUT=0.2s", "ib.retry", "200000 us"),
        ("KEEPALIVE_INTERVAL=1m", "ib.timeout", "180000000 us"),
        ("UD_TIMEOUT=3s", "ib.keepalive", "1000000 us"),
    ] {
        let pairs = variables.split(' ').map(|it| it.split_once('=').unwrap());
        let pairs = Vec::from_iter(pairs.map(|(name, value)| (format!("UCX_{name}"), value)));
        let pairs = Vec::from_iter(pairs.iter().map(|(name, value)| (name.as_str(), *value)));
        assert_eq!(
            received(&mut from_variables(&pairs), key),
            expected,
            "{variables}"
        );
    }
}

#[test]
fn no_value_of_a_settings_type_stops_a_start() {
    let samples = |kind: &'static str| match kind.trim_end_matches("-auto") {
        "uint" => vec!["0", "inf", "-1", "7x", "99999999999"],
        "int" | "ulong" | "float" => vec!["0", "-1", "7x"],
        "size" => vec!["0", "inf", "auto", "-1", "9T", "1kbit"],
        "time" => vec!["0", "-1", "1e-9", "1e30m", "inf"],
        "bool" | "try" => vec!["y", "n", "on", "0"],
        "allow-list" => vec!["all", "^all", "^", "a,^b", "a,{", "a,b[", "a,b[2-1]"],
        "keyed" | "range" | "list" | "text" | "signal" => vec!["1", "0"],
        "hex" => vec!["auto", "0x0"],
        "bandwidth" => vec!["auto", "0MBs"],
        words => words.split('|').collect(),
    };
    let effective = Vec::from_iter(polyrail_config::ucx_counterparts().map(|it| it.0));
    for name in effective {
        let kind = polyrail_config::ucx_setting(&name).unwrap().kind;
        for value in samples(kind)
            .into_iter()
            .chain(kind.ends_with("-auto").then_some("auto"))
        {
            let outcome = Config::defaults().set_ucx(&name, value);
            assert!(outcome.is_ok(), "{name}={value}: {outcome:?}");
        }
    }
}

#[test]
fn a_name_that_ucx_lacks_draws_one_warning() {
    let warnings = |name| from_variables(&[(name, "lo"), ("UCX_IB_ODP_PREFETCH", "y")]).warnings();
    assert_eq!(
        warnings("UCX_NET_DEVICE"),
        ["UCX_NET_DEVICE: UCX has no setting NET_DEVICE; did you mean UCX_NET_DEVICES?"]
    );
    assert!(matches!(&warnings("UCX_HOME")[..], [only] if !only.contains("did you mean")));
    let quiet = from_variables(&[("UCX_HOME", "/opt"), ("UCX_WARN_UNUSED_ENV_VARS", "n")]);
    assert_eq!(quiet.warnings(), [""; 0]);
    assert_says(
        Config::defaults().set_ucx("TSL", "tcp").unwrap_err(),
        &["UCX_TLS"],
    );
}

#[test]
fn the_programs_list_replaces_the_variables_whole() {
    let mut config = from_variables(&[("UCX_TLS", "^cma")]);
    config.set_ucx("TLS", "all").unwrap();
    assert_eq!(received(&mut config, "shm.cma"), "unset");
}
