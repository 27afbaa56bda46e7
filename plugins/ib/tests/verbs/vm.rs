//! Boots the guest.

use polyrail_testkit::Prefix;
use std::io::{BufRead, BufReader, Write, stdout};
use std::process::{Command, Stdio};
use std::{env, ffi::OsStr, path::Path, thread, time::Instant};

/// Tells the guest's tests that they may reconfigure the machine.
pub const MARK: &str = "POLYRAIL_TEST_IN_VM";
/// Names an installation that also holds an MPI program.
pub const PREFIX: &str = "POLYRAIL_TEST_PREFIX";
/// Names mpi4py's source.
pub const MPI4PY: &str = "POLYRAIL_TEST_MPI4PY";

/// About half of the tests' time, as two guests share the work.
const FIRST_HALF: [&str; 5] = ["away", "conformance", "mpi", "selection", "work"];

#[test]
#[ignore = "needs QEMU and Debian's kernel package"]
fn the_guests_tests_pass() {
    let first = FIRST_HALF.map(|module| format!("guest::{module}::"));
    let second = format!("--skip=guest::long:: --skip={}", first.join(" --skip="));
    // A guest's CPUs spin for each other, which is very slow when the machine has none to spare.
    let one_cpu = ("RDMA_VM_CPUS", "1".as_ref());
    boot(
        Prefix::with(&["ib"]),
        &[&first.join(" "), &second],
        &[one_cpu],
        1500,
    );
}

#[test]
#[ignore = "long: cargo xtask test rdma-jobs"]
fn the_long_tests_pass() {
    let tests = polyrail_testkit::mpi4py_tests(env!("CARGO_TARGET_TMPDIR").as_ref(), "3.1.4");
    // A debug build of 32 ranks takes many times as long to start under emulation.
    boot(
        Prefix::optimised(&["ib"]),
        &["guest::long::"],
        // On the host's clock, the timers of 32 ranks alone would fill the emulated CPU.
        &[(MPI4PY, tests.as_ref()), ("RDMA_VM_STEADY", "1".as_ref())],
        10_000,
    );
}

/// Runs a guest for each of `shares`, which are arguments that choose tests.
fn boot(prefix: Prefix, shares: &[&str], variables: &[(&str, &OsStr)], seconds: u32) {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let scratch = tempfile::tempdir().unwrap();
    let spy = scratch.path().join("spy.so");
    let mut compile = Command::new("cc");
    compile
        .args(["-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-o"])
        .arg(&spy);
    assert!(
        compile
            .arg(here.join("tests/verbs/spy.c"))
            .status()
            .unwrap()
            .success()
    );

    // In a folder of its own, so that the host finds no other plugin.
    std::fs::copy(crate::library(), scratch.path().join("libpolyrail_ib.so")).unwrap();

    prefix.compile("mpicc.mpich", "compat/tests/c/mpi_job.c");
    prefix.compile("mpicc.mpich", "plugins/ib/tests/verbs/crowd.c");

    let guest = |share: &str| {
        let mut guest = Command::new(here.join("../../tests/rdma-vm"));
        guest
            .env("RDMA_VM_TIMEOUT", seconds.to_string())
            .envs(variables.iter().copied())
            .env(PREFIX, prefix.path(""))
            .env("POLYRAIL_PLUGIN_PATH", scratch.path())
            // One stream keeps each test's output beside its name.
            .args(["sh", "-c", r#"exec "$@" 2>&1"#, "sh"])
            .args([
                "env",
                &format!("{MARK}=1"),
                &format!("LD_PRELOAD={}", spy.display()),
            ])
            .arg(env::current_exe().unwrap())
            // One at a time, as they count the whole machine's work and take its links down.
            .args([
                "--ignored",
                "--test-threads=1",
                "--nocapture",
                "--skip=vm::",
            ])
            .args(share.split_whitespace());
        guest
    };
    let chosen = env::var("POLYRAIL_TEST_GUEST").ok();
    let shares = chosen.as_deref().map_or(shares.to_vec(), |it| vec![it]);
    let failures = thread::scope(|scope| {
        let start = |(number, share)| scope.spawn(move || follow(number, guest(share)));
        let running = Vec::from_iter((1..).zip(shares).map(start));
        String::from_iter(
            running
                .into_iter()
                .filter_map(|it| it.join().unwrap().err()),
        )
    });
    assert!(failures.is_empty(), "{failures}");
}

/// Runs a guest, and shows each line of its output with its time.
fn follow(number: u32, mut guest: Command) -> Result<(), String> {
    let mut guest = guest.stdout(Stdio::piped()).spawn().unwrap();
    let (start, mut log) = (Instant::now(), String::new());
    for line in BufReader::new(guest.stdout.take().unwrap()).split(b'\n') {
        let line = String::from_utf8_lossy(&line.unwrap()).into_owned() + "\n";
        let time = start.elapsed().as_secs_f32();
        let shown = format!("guest {number} {time:6.1} {line}");
        // Unlike `print!`, this is not held back until the end.
        stdout().write_all(shown.as_bytes()).unwrap();
        log += &line;
    }
    match guest.wait().unwrap() {
        status if status.success() => Ok(()),
        status => Err(format!("\nguest {number}, {status}{}", failures(&log))),
    }
}

/// The output of the tests that failed or never ended, to be repeated at the end of the log.
fn failures(log: &str) -> String {
    let tests = log.split("\ntest ").filter(|it| it.starts_with("guest::"));
    let failed = tests.filter(|it| !matches!(it.split_whitespace().last(), Some("ok")));
    failed.flat_map(|it| ["\n", it]).collect()
}

#[test]
fn the_output_of_failed_and_unfinished_tests_is_repeated() {
    let log = "running 3 tests\ntest guest::a ... why\nFAILED\n\
        test guest::b ... noise\nok\ntest guest::c ... stuck";
    assert_eq!(
        failures(log),
        "\nguest::a ... why\nFAILED\nguest::c ... stuck"
    );
}
