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
        ("UCX_TLS", "^ib,sm", "transports", "^rc,ud,shm"),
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
    let mut config =
        from_variables(&[("UCX_MEMTYPE_CACHE", "n"), ("UCX_RNDV_SCHEME", "put_zcopy")]);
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
