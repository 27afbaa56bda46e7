//! `ucx_perftest` on UCX and the same binary on Polyrail, in turns, from 8 B to 256 MiB.

use crate::double::Double;
use std::collections::HashMap;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

const SIZES: [usize; 10] = [
    8,
    256,
    4 << 10,
    16 << 10,
    64 << 10,
    256 << 10,
    1 << 20,
    4 << 20,
    16 << 20,
    256 << 20,
];
/// `ucx_perftest`'s name for each test, and the sender's and the receiver's memory.
const TESTS: [(&str, &str); 6] = [
    ("tag_lat", "cuda"),
    ("tag_bw", "cuda"),
    ("ucp_put_bw", "cuda"),
    ("ucp_get", "cuda"),
    ("tag_bw", "cuda,host"),
    ("tag_bw", "host,cuda"),
];
/// The seconds after which one run of all the rows has hung: on a GPU, and against a double, where
/// two processes that spin may have to share a core.
const PATIENCE: [&str; 2] = ["60", "600"];

struct Row {
    test: &'static str,
    memory: &'static str,
    size: usize,
}

fn rows() -> Vec<Row> {
    let of_test = |(test, memory)| SIZES.map(|size| Row { test, memory, size });
    TESTS.into_iter().flat_map(of_test).collect()
}

/// The batch file. On a GPU, a row takes some tens of milliseconds.
fn batch(is_double: bool) -> String {
    let line = |(index, Row { test, memory, size }): (usize, Row)| {
        let count = match is_double {
            true => 1,
            false => ((1 << 30) / size).clamp(8, 2000),
        };
        let warm = if is_double { 1 } else { (count / 10).max(2) };
        format!("row{index} -t {test} -m {memory} -s {size} -n {count} -w {warm}\n")
    };
    rows().into_iter().enumerate().map(line).collect()
}

/// Runs every row between two processes, and gives the seconds for each message.
fn run(words: &[&Path], batch: &Path, is_double: bool) -> Result<Vec<f64>, String> {
    let port = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
    let port = port.unwrap().port().to_string();
    let side = || {
        let mut command = Command::new("timeout");
        command
            .args(["--foreground", PATIENCE[usize::from(is_double)]])
            .args(words);
        command.args(["-p", &port, "-f", "-v", "-b"]).arg(batch);
        command
    };
    let mut server = side().stdout(Stdio::piped()).spawn().unwrap();
    let output = loop {
        // The server would take a probe for its client, so the client itself tries.
        std::thread::sleep(Duration::from_millis(200));
        let output = side()
            .arg("127.0.0.1")
            .stderr(Stdio::inherit())
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        if !text.contains("Connection refused") || server.try_wait().unwrap().is_some() {
            break text;
        }
    };
    let served = server.wait_with_output().unwrap();
    // A row starts with its name, and ends with the overall message rate.
    let figure = |line: &str| {
        let (name, rest) = line.split_once(',')?;
        let rate: f64 = rest.rsplit(',').next()?.trim().parse().ok()?;
        // The rate is rounded to whole messages, so where it is low the time is read instead.
        let micros: f64 = rest.split(',').nth(3)?.trim().parse().ok()?;
        let seconds = if rate < 1e4 { micros / 1e6 } else { 1.0 / rate };
        Some((name.trim().strip_prefix("row")?.parse().ok()?, seconds))
    };
    let found = HashMap::<usize, f64>::from_iter(output.lines().filter_map(figure));
    let all = Option::from_iter((0..rows().len()).map(|row| found.get(&row).copied()));
    all.filter(|_| served.status.success())
        .ok_or_else(|| format!("{output}{}", String::from_utf8_lossy(&served.stdout)))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn main(perftest: &Path, polyrail: &Path) -> ExitCode {
    let is_double = Double::of("cuda").is_some();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(batch(is_double).as_bytes()).unwrap();
    let launcher = ["run", "--companions", "never", "--"].map(Path::new);
    let contenders = [
        vec![perftest],
        [&[polyrail], &launcher[..], &[perftest]].concat(),
    ];
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..if is_double { 1 } else { 3 } {
        for index in [round % 2, 1 - round % 2] {
            match run(&contenders[index], file.path(), is_double) {
                Ok(seconds) => times[index].push(seconds),
                Err(output) => {
                    println!(
                        "FAIL  ucx_perftest on {}:\n{output}",
                        ["UCX", "Polyrail"][index]
                    );
                    return ExitCode::FAILURE;
                }
            }
        }
    }
    println!(
        "| Test | Memory | Bytes | UCX, µs | Polyrail, µs | Times faster | |\n|---|---|--:|--:|--:|--:|---|"
    );
    let mut slower = 0;
    for (index, Row { test, memory, size }) in rows().into_iter().enumerate() {
        let [theirs, ours] = times
            .each_ref()
            .map(|it| Vec::from_iter(it.iter().map(|run| run[index] * 1e6)));
        let ratio = median(theirs.iter().zip(&ours).map(|(a, b)| a / b).collect());
        slower += usize::from(ratio < 1.0);
        let mark = if ratio < 1.0 { "slower" } else { "" };
        let (theirs, ours) = (median(theirs), median(ours));
        println!("| {test} | {memory} | {size} | {theirs:.2} | {ours:.2} | {ratio:.2} | {mark} |");
    }
    let goal = format!("no row slower than UCX ({slower} of {} are)", rows().len());
    crate::speed::judge(&goal, slower == 0);
    ExitCode::SUCCESS
}
