//! Test suites and benchmarks that others wrote. Each leaves out only what fails on UCX too.

use super::*;
use std::path::PathBuf;

/// These need process spawning or a file system, which do not involve UCP.
const UNRELATED: &str = "spawn|dynproc|test_io|test_file|util_dtlib|util_pool";

struct Mpi4py<'a> {
    launcher: String,
    python: &'a Path,
    version: &'static str,
    failing_on_ucx: &'static str,
    variables: &'a [(&'a str, &'a OsStr)],
    /// How many tests there are.
    least: usize,
}

impl Mpi4py<'_> {
    fn passes(&self, transport: &str) {
        let (site, cache) = (Site::new(), env!("CARGO_TARGET_TMPDIR"));
        let source = polyrail_testkit::mpi4py_tests(cache.as_ref(), self.version);
        let mut command = site.run(transport, "env");
        command
            .args(self.launcher.split(' '))
            .args(["-n", "2"])
            .arg(self.python);
        command
            .arg(source.join("test/runtests.py"))
            .args(["--no-builddir", "-e", UNRELATED]);
        command
            .args(self.failing_on_ucx.split(' '))
            .envs(self.variables.iter().copied());
        let log = command.succeeds_within(1500);
        assert_carried(&log, transport, 2);
        let count = |line: &str| {
            line.strip_prefix("Ran ")?
                .split(' ')
                .next()?
                .parse::<usize>()
                .ok()
        };
        assert!(
            log.lines().filter_map(count).max() >= Some(self.least),
            "{log}"
        );
        let results = log
            .lines()
            .filter(|line| line.starts_with("Ran ") || line.starts_with("OK"));
        println!(
            "{} on {transport}: {:?}",
            self.launcher,
            Vec::from_iter(results)
        );
    }
}

fn mpi4py_on_debians_mpich(transport: &str) {
    let wheel = cached("mpi4py-4.1.2-wheels", |folder| {
        // The wheel asks for MPICH's library by its upstream name.
        let script =
            "python3 -m pip install --quiet --only-binary :all: --target \"$0\" mpi4py==4.1.2 numpy
            ln -s /usr/lib/*/libmpich.so.12 \"$0/libmpi.so.12\"";
        Command::new("sh")
            .args(["-ec", script])
            .arg(folder)
            .succeeds_within(900);
    });
    let suite = Mpi4py {
        launcher: "mpiexec.mpich".to_owned(),
        python: "python3".as_ref(),
        version: "4.1.2",
        failing_on_ucx: "-e util_sync",
        variables: &[
            ("MPI4PY_MPIABI", "mpich".as_ref()),
            ("PYTHONPATH", wheel.as_ref()),
            ("LD_LIBRARY_PATH", wheel.as_ref()),
        ],
        least: 1848,
    };
    suite.passes(transport);
}

fn mpi4py_on_debians_open_mpi(transport: &str) {
    let suite = Mpi4py {
        launcher: format!("mpiexec.openmpi {OPEN_MPI}"),
        python: "/usr/bin/python3".as_ref(),
        version: "3.1.4",
        failing_on_ucx: "-e test_win",
        variables: &[],
        least: 1221,
    };
    suite.passes(transport);
}

mod debian_shm {
    #[test]
    #[ignore = "needs root, both MPIs and pip: cargo xtask test mpi4py"]
    fn mpi4py_on_mpich() {
        super::mpi4py_on_debians_mpich("shm");
    }

    #[test]
    #[ignore = "needs root, both MPIs and pip: cargo xtask test mpi4py"]
    fn mpi4py_on_open_mpi() {
        super::mpi4py_on_debians_open_mpi("shm");
    }
}

mod long {
    use super::*;

    const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

    fn open_mpi_5() -> PathBuf {
        conda("open-mpi-5", "openmpi=5 ucx=1.22 python=3.12 mpi4py=4.1.2")
    }

    #[test]
    #[ignore = "long: cargo xtask test ucx-clients"]
    fn mpi4py_on_debians_mpis_over_tcp() {
        mpi4py_on_debians_mpich("tcp");
        mpi4py_on_debians_open_mpi("tcp");
    }

    #[test]
    #[ignore = "long: cargo xtask test ucx-clients"]
    fn mpi4py_on_mpich_5() {
        let prefix = conda("mpich-5", "mpich=5 ucx=1.22 python=3.12 mpi4py=4.1.2");
        let suite = Mpi4py {
            launcher: prefix.join("bin/mpiexec").display().to_string(),
            python: &prefix.join("bin/python"),
            version: "4.1.2",
            failing_on_ucx: "-e comm_topo",
            variables: &[
                ("MPIR_CVAR_NOLOCAL", "1".as_ref()),
                ("MPIR_CVAR_CH4_NETMOD", "ucx".as_ref()),
            ],
            least: 1894,
        };
        TRANSPORTS
            .iter()
            .for_each(|transport| suite.passes(transport));
    }

    #[test]
    #[ignore = "long: cargo xtask test ucx-clients"]
    fn mpi4py_on_open_mpi_5() {
        let prefix = open_mpi_5();
        let suite = Mpi4py {
            launcher: format!("{} {OPEN_MPI}", prefix.join("bin/mpiexec").display()),
            python: &prefix.join("bin/python"),
            version: "4.1.2",
            failing_on_ucx: "-e ulfm -e util_sync -x TestIntercommCreateFromGroups",
            variables: &[],
            least: 1822,
        };
        TRANSPORTS
            .iter()
            .for_each(|transport| suite.passes(transport));
    }

    #[test]
    #[ignore = "long: cargo xtask test ucx-clients"]
    fn openshmem() {
        let (site, prefix) = (Site::new(), open_mpi_5());
        let flags =
            "cc -isystem @/include -L@/lib -Wl,-rpath,@/lib,--allow-shlib-undefined -loshmem -lmpi";
        let compiler = flags.replace('@', prefix.to_str().unwrap());
        let program = site.prefix.compile(&compiler, "compat/tests/c/shmem_job.c");
        for transport in TRANSPORTS {
            let mut command = site.run(transport, prefix.join("bin/oshrun"));
            command
                .args(["--oversubscribe", "--bind-to", "none", "-n", "3"])
                .arg(&program);
            assert_carried(&command.succeeds_within(600), transport, 3);
        }
    }

    #[test]
    #[ignore = "long: cargo xtask test ucx-clients"]
    fn hpcc() {
        let site = Site::new();
        for transport in TRANSPORTS {
            let folder = tempfile::tempdir().unwrap();
            let input = folder.path().join("hpccinf.txt");
            std::fs::write(input, HPCC_INPUT.join("\n") + "\n").unwrap();
            let mut command = site.run(transport, "mpiexec.openmpi");
            command
                .args(OPEN_MPI.split(' '))
                .args(["-n", "4", "--wdir"])
                .arg(folder.path());
            assert_carried(&command.arg("hpcc").succeeds_within(1500), transport, 4);
            let report = std::fs::read_to_string(folder.path().join("hpccoutf.txt")).unwrap();
            assert!(
                report.contains("\nSuccess=1\n") && !report.contains("FAILED"),
                "{report}"
            );
        }
    }

    /// One problem of order 500 on a grid of 2 by 2.
    #[rustfmt::skip]
    const HPCC_INPUT: [&str; 36] = [
        "", "", "unused", "8", "1", "500", "1", "80", "0", "1", "2", "2", "16.0", "1", "2", "1", "4", "1",
        "2", "1", "1", "1", "1", "1", "1", "2", "64", "0", "0", "1", "8", "", "0", "1200", "0", "40",
    ];

    #[test]
    #[ignore = "long: cargo xtask test ucx-clients"]
    fn netpipe() {
        let site = Site::new();
        for transport in TRANSPORTS {
            let mut command = site.run(transport, "mpiexec.mpich");
            command.args("-n 2 NPmpich2 -i -o /dev/null".split(' '));
            let log = command.succeeds_within(900);
            assert_carried(&log, transport, 2);
            assert!(
                log.matches("Integrity check passed").count() > 30 && !log.contains("failed"),
                "{log}"
            );
        }
    }

    #[test]
    #[ignore = "long: cargo xtask test ucx-clients"]
    fn every_ucp_test_of_ucx_perftest() {
        let (site, perftest) = (Site::new(), open_mpi_5().join("bin/ucx_perftest"));
        let help = Command::new(&perftest).arg("-h").ends_within(60).text;
        let tests = help.lines().filter(|line| line.contains(" - UCP "));
        let tests = Vec::from_iter(tests.filter_map(|line| line.split_whitespace().next()));
        assert!(tests.len() >= 15, "{help}");
        let pair = "\"$0\" -p 4000 & until ss -ltn | grep -q :4000; do sleep 0.05; done
            \"$0\" 127.0.0.1 -p 4000 -t $1 -s $2 -n 200 -w 20; wait $!";
        for (transport, test) in TRANSPORTS
            .iter()
            .flat_map(|it| tests.iter().map(move |test| (*it, *test)))
        {
            let is_atomic = ["add", "swap"].iter().any(|word| test.ends_with(word));
            for size in if is_atomic {
                ["4", "8"]
            } else {
                ["8", "300000"]
            } {
                let mut command = site.run(transport, "sh");
                let log = command
                    .args(["-ec", pair])
                    .arg(&perftest)
                    .args([test, size])
                    .succeeds_within(300);
                assert!(
                    log.contains("Final:") && log.matches("libucp is Polyrail").count() == 2,
                    "{log}"
                );
                // On shm, a one-sided test needs no frame.
                assert!(
                    carriers(&log, transport) == 2
                        || (transport == "shm" && test.starts_with("ucp_")),
                    "{log}"
                );
            }
        }
    }
}
