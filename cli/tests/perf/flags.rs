//! Options, batch files and the forms of output.

use crate::{
    ATOMIC_TESTS, MEMORY_TESTS, MESSAGE_TESTS, batch, polyrail, refusal, results, succeed, verify,
};

#[test]
fn each_way_of_sending_and_receiving_keeps_the_data() {
    let lines = [
        "-t tag_bw -s 0",
        "-t tag_bw -s 16,48,8k,100k,14 -D iov",
        "-t tag_lat -s 1k:16 -D iov,contig -i 2k",
        "-t tag_bw -s 100k -D contig,iov -z",
        "-t tag_bw -C -U",
        "-t tag_sync_lat -s 200k -U",
        "-t tag_lat -E sleep -I -e",
        "-t tag_bw -T 3 -M multi -m host,host",
        "-t stream_bw -s 70000 -r recv_data",
        "-t stream_lat -r recv_data -E sleep",
        "-t ucp_am_bw -H 100 -y",
        "-t ucp_am_lat -s 0 -H 16",
        "-t ucp_get -s 1k -E sleep -z -B",
    ];
    for transport in ["shm", "tcp"] {
        verify("--local", transport, &lines.map(str::to_owned));
    }
}

#[test]
fn unchecked_runs_give_figures_that_agree() {
    let tests = [&MESSAGE_TESTS[..], &MEMORY_TESTS, &ATOMIC_TESTS].concat();
    let content = String::from_iter(tests.iter().map(|test| format!("{test} -t {test}\n")));
    let (mut command, _file) = batch("perf --local -n 70 -w 0 -R 99.9", &content);
    let results = results(&mut command);
    assert_eq!(
        Vec::from_iter(results.iter().map(|result| &result["test"])),
        tests
    );
    for result in results {
        let number = |value: &serde_json::Value| value.as_f64().unwrap();
        let (latency, rate) = (
            &result["latency_us"],
            number(&result["messages_per_second"]),
        );
        assert_eq!(
            (&result["iterations"], &result["verified"]),
            (&70.into(), &false.into())
        );
        assert!(
            number(&latency["p50"]) <= number(&latency["p99.9"]),
            "{result}"
        );
        assert!(
            (number(&latency["mean"]) * rate / 1e6 - 1.0).abs() < 1e-6,
            "{result}"
        );
        assert!(
            (number(&result["bytes_per_second"]) / rate - 8.0).abs() < 1e-6,
            "{result}"
        );
    }
}

#[test]
fn a_sweep_ends_at_its_last_size() {
    let results = results(&mut polyrail(
        "perf -l -t tag_bw -s 0..100 --step 8 -n 3 -w 0",
    ));
    assert_eq!(
        Vec::from_iter(results.iter().map(|result| &result["size"])),
        [0, 1, 8, 64, 100]
    );
}

#[test]
fn batch_files_multiply_however_they_were_saved() {
    let (mut command, _tests) = batch(
        "perf -l -n 3 -w 0 -v",
        "\u{feff}# tests\r\nlat  -t tag_lat\r\n\r\n\tb,w -t tag_bw -n 5 # more\r\n",
    );
    let (_, sizes) = batch("", "small -s 1\nlarge -s 1k");
    let csv = succeed(command.arg("-b").arg(sizes.path())).out;
    let starts = [
        "batch_1,batch_2,iterations,50.0_percentile_lat,",
        "lat,small,3,",
        "lat,large,3,",
        "\"b,w\",small,5,",
        "\"b,w\",large,5,",
    ];
    assert_eq!(csv.lines().count(), starts.len(), "{csv}");
    assert!(
        csv.lines()
            .zip(starts)
            .all(|(line, start)| line.starts_with(start)),
        "{csv}"
    );
}

#[test]
fn a_bad_batch_line_is_named_before_anything_runs() {
    for (content, cause) in [
        (
            "ok -t tag_lat\nbad -t tag_latt",
            ":2: invalid value 'tag_latt'",
        ),
        ("-t tag_lat", ":1: a line starts with a name"),
        (
            "\n\nwide -t ucp_fadd -s 16",
            ":3: ucp_fadd needs -s 4 or -s 8",
        ),
        ("# nothing", "has no test"),
    ] {
        let (mut command, _file) = batch("perf --local", content);
        let said = refusal(&mut command);
        assert!(said.contains(cause), "{said}");
    }
}

#[test]
fn impossible_options_are_refused_with_the_cause() {
    // Two sides' buffers of this size would fit, but not beside the copies that check them.
    let system = rustix::system::sysinfo();
    let sixth = u128::from(system.totalram) * u128::from(system.mem_unit) / 6;
    let checked = format!("-t tag_bw -s {sixth} -O 1 --verify");
    for (options, cause) in [
        (&*checked, "over 40% of this machine's memory"),
        ("", "pass one, such as -t tag_lat"),
        ("-t am_bw", "ucp_am_bw"),
        ("-t tag_bw -s 8x", "is not a size"),
        ("-t tag_bw -s 100T", "over 40% of this machine's memory"),
        ("-t tag_bw -n 0", "-n must be at least 1"),
        ("-t tag_bw -m gaudi", "expected one of host"),
        ("-t tag_bw -c 1000", "CPU 1000 (-c) is absent"),
        ("-t stream_bw -s 0", "needs a size of at least 1"),
        ("-t ucp_get -D iov", "takes only -D contig"),
        ("-t ucp_am_bw -H 1M", "a header (-H) has at most"),
    ] {
        let said = refusal(&mut polyrail(&format!("perf --local {options}")));
        assert!(said.contains(cause), "{options}: {said}");
    }
}

#[test]
fn an_idle_target_serves_unless_it_needs_the_thread_that_is_turned_off() {
    verify(
        "--local",
        "shm",
        &["-t ucp_put_bw -o", "-t ucp_fadd -o"].map(str::to_owned),
    );
    verify("--local", "tcp", &["-t ucp_get -o".to_owned()]);
    let mut alone = polyrail("perf --local -t ucp_get -o");
    alone.env("POLYRAIL_PROGRESS_BACKGROUND", "false");
    let said = refusal(alone.env("POLYRAIL_TRANSPORTS", "tcp"));
    assert!(said.contains("leave out -o"), "{said}");
}
