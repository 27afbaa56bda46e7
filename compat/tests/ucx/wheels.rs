//! Python clients from PyPI, whose wheels bring a UCX of their own.

use super::*;
use polyrail_testkit::in_repository;
use std::path::PathBuf;

const DASK: &str = "distributed-ucxx-cu12==0.52.0 pandas<4 pyarrow";
/// Its dependencies, such as PyTorch, are for GPU memory only.
const NIXL: &str = "--no-deps nixl-cu12==1.5.2 numpy<3";

fn installed(name: &str, packages: &str) -> PathBuf {
    cached(name, |folder| {
        Command::new("python3")
            .args("-m pip install --quiet --no-compile --target".split(' '))
            .arg(folder)
            .args(packages.split(' '))
            .succeeds_within(1200);
    })
}

fn job(site: &Site, transport: &str, wheels: &Path, script: &str) -> Command {
    let mut command = site.run(transport, "python3");
    command.arg(in_repository("compat/tests/python").join(script));
    command.env("PYTHONPATH", wheels).env("UCXPY_IFNAME", "lo");
    // Each process would otherwise compile all of Dask and pandas again.
    command.env_remove("PYTHONDONTWRITEBYTECODE");
    command
}

/// Each process has Polyrail's transport, none of UCX's, and one libucs.
#[track_caller]
fn assert_taken_over(log: &str, transport: &str, processes: usize) {
    let lists = Vec::from_iter(log.lines().filter(|line| line.starts_with("mapped:")));
    assert_eq!(lists.len(), processes, "{log}");
    for list in lists {
        let is_libucs = |file: &&str| file.contains("/libucs.") || file.contains("/libucs-");
        assert!(
            list.contains(&format!("/libpolyrail_{transport}.so")),
            "{list}"
        );
        assert!(!list.contains("/libuct_"), "{list}");
        assert_eq!(list.split(' ').filter(is_libucs).count(), 1, "{list}");
    }
    assert!(
        log.matches("libucp is Polyrail").count() >= processes,
        "{log}"
    );
    assert!(!log.contains("INSTEAD_OF_POLYRAIL"), "{log}");
}

/// `transports` starts with the one that must carry the traffic.
fn dask(transports: &str) {
    let (site, wheels) = (Site::new(), installed("dask-0.52", DASK));
    let log = job(&site, transports, &wheels, "dask_job.py").succeeds_within(600);
    assert_taken_over(&log, transports.split(',').next().unwrap(), 3);
}

fn nixl(transport: &str) {
    let (site, wheels) = (Site::new(), installed("nixl-1.5", NIXL));
    let mut command = job(&site, transport, &wheels, "nixl_job.py");
    // `polyrail run` must undo this, which would bind NIXL to its own UCX.
    let log = command.env("NIXL_UCX_DEEPBIND", "1").succeeds_within(600);
    assert_taken_over(&log, transport, 2);
    assert_carried(&log, transport, 2);
}

mod quick {
    use super::*;

    #[test]
    #[ignore = "needs root and pip: cargo xtask test wheels"]
    fn dask_shuffles_and_merges() {
        dask("shm,tcp");
    }

    #[test]
    #[ignore = "needs root and pip: cargo xtask test wheels"]
    fn nixl_writes_and_reads() {
        nixl("shm");
        nixl("tcp");
    }

    #[test]
    #[ignore = "needs pip: cargo xtask test wheels"]
    fn the_jobs_pass_the_type_checker() {
        Command::new("python3")
            .args("-m mypy --strict --ignore-missing-imports --cache-dir=/dev/null".split(' '))
            .arg(in_repository("compat/tests/python"))
            .env("PYTHONPATH", installed("mypy-1", "mypy<2"))
            .succeeds_within(600);
    }
}

mod long {
    #[test]
    #[ignore = "long: cargo xtask test ucx-clients"]
    fn dask_over_tcp() {
        super::dask("tcp");
    }
}
