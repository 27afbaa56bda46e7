//! C programs that were built against Debian's UCX, and `polyrail run` itself.

use super::*;
use std::os::unix::process::ExitStatusExt;

fn build(prefix: &Prefix, name: &str) -> std::path::PathBuf {
    prefix.compile("cc -lucp", &format!("compat/tests/c/{name}.c"))
}

fn run(prefix: &Prefix, program: impl AsRef<OsStr>) -> Command {
    let mut command = prefix.polyrail("run --");
    command.arg(program);
    command
}

#[test]
#[ignore = "needs UCX's headers: cargo xtask test ucp"]
fn what_clients_count_on_holds_here_as_on_ucx() {
    let prefix = Prefix::with(&[]);
    let program = build(&prefix, "clients");
    let mut on_ucx = Command::new(&program);
    on_ucx
        .envs([("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo")])
        .succeeds_within(120);
    for (allowed, used) in [("sm,tcp", "shm"), ("tcp", "tcp")] {
        let mut command = run(&prefix, &program);
        let log = command
            .envs([("UCX_TLS", allowed), ("UCX_LOG_LEVEL", "info")])
            .succeeds_within(120);
        assert_eq!(carriers(&log, used), 2, "{log}");
    }
}

#[test]
#[ignore = "needs UCX's headers: cargo xtask test ucp"]
fn valgrind_finds_no_error_or_leak() {
    let prefix = Prefix::with(&[]);
    let program = build(&prefix, "hello");
    for transport in ["sm", "tcp"] {
        let mut command = run(&prefix, "valgrind");
        command
            .args("--error-exitcode=9 --leak-check=full".split(' '))
            .arg(&program);
        let log = command.env("UCX_TLS", transport).succeeds_within(600);
        assert!(
            log.contains("\nhello\n") && log.contains(" 0 errors from 0 "),
            "{log}"
        );
    }
}

#[test]
#[ignore = "needs UCX's headers: cargo xtask test ucp"]
fn bad_input_gets_an_error_and_its_cause_is_logged() {
    let prefix = Prefix::with(&[]);
    let (program, foreign) = (build(&prefix, "bad_input"), prefix.path("address"));
    Command::new(&program)
        .arg(&foreign)
        .env("UCX_NET_DEVICES", "lo")
        .succeeds_within(120);
    let mut command = run(&prefix, program);
    command.arg(foreign).envs([
        ("UCX_MAX_RNDV_RAILS", "3"),
        ("MINE_UCX_MAX_RNDV_RAILS", "4"),
    ]);
    let log = command.succeeds_within(120);
    for line in [
        "if it came from UCX, run both ends on Polyrail",
        "the worker address is damaged: its checksum is wrong",
        "the remote key is damaged: its length is wrong",
        "\"soon\"",
        "\nUCX_RNDV_THRESH=12k\n",
        "\nUCX_MAX_RNDV_RAILS=4\n",
        "\nUCX_ZCOPY_THRESH=1\n",
    ] {
        assert!(log.contains(line), "no {line:?} in:\n{log}");
    }
}

#[test]
#[ignore = "needs UCX's headers: cargo xtask test ucp"]
fn the_library_is_a_quiet_guest() {
    let prefix = Prefix::with(&[]);
    let program = build(&prefix, "guest");
    for transport in ["sm", "tcp"] {
        let mut command = run(&prefix, "sh");
        command
            .args(["-c", "exec \"$0\" 2>/dev/null"])
            .arg(&program);
        assert_eq!(command.env("UCX_TLS", transport).succeeds_within(120), "");
    }
}

#[test]
#[ignore = "needs UCX's headers: cargo xtask test ucp"]
fn the_library_may_be_closed_at_any_time() {
    let prefix = Prefix::with(&[]);
    let program = prefix.compile("cc -ldl", "compat/tests/c/unloading.c");
    let mut command = Command::new(program);
    command.env("LD_LIBRARY_PATH", prefix.path("lib/polyrail/ucx"));
    let log = command
        .env("UCX_TLS", "sm")
        .env("POLYRAIL_LOG", "debug")
        .succeeds_within(120);
    assert!(
        log.contains("polyrail"),
        "it ran on another library:\n{log}"
    );
}

#[test]
#[ignore = "needs libucp built: cargo xtask test ucp"]
fn run_passes_on_arguments_statuses_and_signals() {
    let prefix = Prefix::with(&[]);
    let shell = |script: &str| {
        let mut command = run(&prefix, "sh");
        command
            .args(["-c", script, "two words; $HOME"])
            .env("OMPI_MCA_pml", "ob1");
        command.env("LD_PRELOAD", "libm.so.6").ends_within(60)
    };
    let library = prefix.path("lib/polyrail/ucx/libucp.so.0");
    let expected = format!("two words; $HOME|{}:libm.so.6|ob1\n", library.display());
    assert_eq!(
        shell("echo \"$0|$LD_PRELOAD|$OMPI_MCA_pml\"").text,
        expected
    );
    assert_eq!(shell("exit 7").status.code(), Some(7));
    assert_eq!(shell("kill -TERM $$").status.signal(), Some(15));
    assert_eq!(
        run(&prefix, "no-such-program")
            .ends_within(60)
            .status
            .code(),
        Some(127)
    );

    std::fs::remove_file(library).unwrap();
    let ended = shell("true");
    assert!(
        !ended.status.success() && ended.text.contains("polyrail-ucx"),
        "{}",
        ended.text
    );
}

#[test]
#[ignore = "needs UCX's headers: cargo xtask test ucp"]
fn gpu_memory_works_against_a_double_of_the_driver() {
    let prefix = Prefix::with(&["cuda"]);
    let folder = prefix.path("");
    let mut double = Command::new(polyrail_testkit::in_repository("tests/gpu/doubles/build"));
    double.arg("cuda").arg(&folder).succeeds_within(300);
    let compiler = format!("cc -lucp -L{} -lcuda", folder.display());
    let mut command = run(&prefix, prefix.compile(&compiler, "compat/tests/c/gpu.c"));
    let log = command.env("LD_LIBRARY_PATH", folder).succeeds_within(300);
    assert!(log.contains("rocm"), "{log}");
}

/// Builds against Polyrail's own headers and libraries, and nothing of UCX.
fn build_on_ours(prefix: &Prefix, name: &str) -> std::path::PathBuf {
    let headers = polyrail_testkit::in_repository("compat/dev/include");
    let libraries = prefix.path("lib/polyrail/ucx");
    let (headers, libraries) = (headers.display(), libraries.display());
    let compiler = format!("cc -I{headers} {libraries}/libucp.so.0 {libraries}/libucs.so.0");
    prefix.compile(&compiler, &format!("compat/tests/c/{name}.c"))
}

#[test]
#[ignore = "needs libucp built: cargo xtask test ucp"]
fn programs_built_against_polyrail_alone_run() {
    // What Open MPI and MPICH include. A compiler would take a missing one from the system's UCX.
    let headers =
        "ucm/api/ucm.h ucp/api/ucp_def.h ucp/api/ucp_version.h ucs/type/status.h uct/api/version.h";
    let folder = polyrail_testkit::in_repository("compat/dev/include");
    for header in headers.split(' ') {
        assert!(folder.join(header).is_file(), "{header}");
    }
    let prefix = Prefix::with(&[]);
    let log = |name| {
        let mut command = prefix.polyrail("run --companions always --");
        command
            .arg(build_on_ours(&prefix, name))
            .succeeds_within(120)
    };
    log("clients");
    let log = log("corners");
    assert!(
        log.contains(" WARN b.c:7: logged 1.5 -3 4 0.25 100%\n"),
        "{log}"
    );
}

#[test]
#[ignore = "needs UCX's headers: cargo xtask test ucp"]
fn a_program_with_address_sanitizer_runs() {
    let prefix = Prefix::with(&[]);
    let program = prefix.compile("cc -fsanitize=address -lucp", "compat/tests/c/hello.c");
    // Where the kernel randomises many bits of an address, older runtimes fail to start at times.
    let mut command = run(&prefix, "setarch");
    command
        .arg("-R")
        .arg(program)
        .env("ASAN_OPTIONS", "detect_leaks=0");
    let log = command.env("UCX_LOG_LEVEL", "info").succeeds_within(120);
    assert!(
        log.contains("libucp is Polyrail") && log.contains("hello\n"),
        "{log}"
    );
}

#[test]
#[ignore = "needs UCX's headers: cargo xtask test ucp"]
fn a_process_that_ends_up_on_ucx_says_so() {
    let prefix = Prefix::with(&[]);
    let program = build(&prefix, "hello");
    let says_so = |arguments: &[&str]| {
        let mut command = run(&prefix, "env");
        let log = command.args(arguments).arg(&program).succeeds_within(120);
        log.contains("UCX_IS_IN_USE_HERE_INSTEAD_OF_POLYRAIL")
    };
    assert!(says_so(&["--unset=LD_PRELOAD"]) && !says_so(&[]));
}
