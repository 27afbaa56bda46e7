//! An MPI program of our own under Debian's two MPIs.

use super::*;
use polyrail_testkit::in_repository;

const SOURCE: &str = "compat/tests/c/mpi_job.c";

/// Each MPI's compiler, and its launcher with flags.
fn both() -> [(&'static str, String); 2] {
    [
        ("mpicc.mpich", "mpiexec.mpich".to_owned()),
        ("mpicc.openmpi", format!("mpiexec.openmpi {OPEN_MPI}")),
    ]
}

fn job(site: &Site, transport: &str, launcher: &str, ranks: usize, program: &Path) -> Command {
    let mut command = site.run(transport, "env");
    command
        .args(launcher.split(' '))
        .args(["-n", &ranks.to_string()])
        .arg(program);
    command
}

#[test]
#[ignore = "needs root and both MPIs: cargo xtask test mpi"]
fn eight_ranks_finish_on_each_transport() {
    let site = Site::new();
    for (compiler, launcher) in both() {
        let program = site.prefix.compile(compiler, SOURCE);
        for transport in ["shm", "tcp"] {
            let log = job(&site, transport, &launcher, 8, &program).succeeds_within(600);
            assert_carried(&log, transport, 8);
            let timing = log.lines().find(|line| line.contains("collectives took"));
            println!("{compiler} on {transport}: {}", timing.unwrap());
        }
    }
}

#[test]
#[ignore = "needs root and both MPIs: cargo xtask test mpi"]
fn they_run_on_a_machine_with_no_ucx() {
    let site = Site::new();
    let programs = both().map(|(compiler, _)| {
        let program = site.prefix.path(compiler);
        std::fs::rename(site.prefix.compile(compiler, SOURCE), &program).unwrap();
        program
    });
    site.host
        .sh("for file in /usr/lib/*/libuc[pstm].so.0; do mount --bind /dev/null $file; done");
    for ((_, launcher), program) in both().iter().zip(&programs) {
        assert_carried(
            &job(&site, "shm", launcher, 2, program).succeeds_within(300),
            "shm",
            2,
        );
    }
}

#[test]
#[ignore = "needs root and both MPIs: cargo xtask test mpi"]
fn four_ranks_on_two_hosts_use_shm_within_each_and_tcp_or_tls_between() {
    let site = Site::with(&["tls"]);
    let (program, agent) = (
        site.prefix.compile("mpicc.mpich", SOURCE),
        site.prefix.path("ssh"),
    );
    let [here, there] = [&site.host, &site.other].map(|host| host.entrance().join(" "));
    let script = format!(
        "#!/bin/sh\n[ $1 = 10.0.0.1 ] && enter='{here}' || enter='{there}'\nshift\nexec $enter sh -c \"$*\"\n"
    );
    std::fs::write(site.prefix.path("agent"), script).unwrap();
    site.prefix.install(&site.prefix.path("agent"), "ssh");
    let launcher = format!(
        "mpiexec.mpich -launcher rsh -launcher-exec {} -localhost 10.0.0.1 -hosts 10.0.0.1:2,10.0.0.2:2",
        agent.display()
    );
    for (transports, between) in [("all", "tcp"), ("tls,shm", "tls")] {
        let (before, mut job) = (
            site.other.sent(0),
            job(&site, "all", &launcher, 4, &program),
        );
        let log = job
            .env("POLYRAIL_TRANSPORTS", transports)
            .succeeds_within(600);
        assert_carried(&log, "shm", 4);
        assert_carried(&log, between, 4);
        assert!(
            !log.contains("WARN") && site.other.sent(0) - before > 4 << 20,
            "{log}"
        );
    }
}

#[test]
#[ignore = "needs root and both MPIs: cargo xtask test mpi"]
fn a_vendors_plugin_carries_a_job() {
    let site = Site::new();
    let (vendor, target) = (
        site.prefix.path("vendor"),
        Path::new(env!("CARGO_TARGET_TMPDIR")).join("uds"),
    );
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["build", "--manifest-path"])
        .arg(in_repository("examples/plugin-rust/Cargo.toml"));
    cargo.arg("--target-dir").arg(&target).succeeds_within(1200);
    site.prefix.install(
        &target.join("debug/libpolyrail_uds.so"),
        "vendor/libpolyrail_uds.so",
    );
    let compiler = format!(
        "cc -shared -fPIC -I{}",
        in_repository("plugin-api/include").display()
    );
    let in_c = site.prefix.compile(&compiler, "examples/plugin-c/cuds.c");
    site.prefix.install(&in_c, "vendor/libpolyrail_cuds.so");

    let program = site.prefix.compile("mpicc.openmpi", SOURCE);
    for transport in ["uds", "cuds"] {
        // Lane selection must prefer it to tcp.
        let mut command = job(
            &site,
            &format!("tcp,{transport}"),
            &both()[1].1,
            3,
            &program,
        );
        let log = command
            .env("POLYRAIL_PLUGIN_PATH", &vendor)
            .succeeds_within(600);
        assert_carried(&log, transport, 3);
    }
}
