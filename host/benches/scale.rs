//! How matching, memory and idle progress grow: `cargo bench -p polyrail --bench scale`.

use polyrail::{Address, Config, Context, Endpoint, Worker};
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const MIB: f64 = (1 << 20) as f64;
const FLOOD: u64 = 2 << 20;
const FLOOD_TAGS: u64 = 1 << 40;

fn worker() -> Worker {
    let mut config = Config::defaults();
    config.set("devices", "lo").unwrap();
    Worker::new(&Context::with_config(config).unwrap()).unwrap()
}

/// A figure of `/proc/self/status`, in bytes.
fn memory(field: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    line.unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse::<f64>()
        .unwrap()
        * 1024.0
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Seconds to queue `count` receives or messages and match them in reverse order.
fn matching(count: u64, mask: u64, unexpected: bool) -> f64 {
    let worker = worker();
    let endpoint = worker.connect(worker.address()).unwrap();
    let send = |number: u64| endpoint.send_blocking(number << 8 | 7, &[]).unwrap();
    let receive = |number: u64| worker.receive(number << 8 | 7, mask, Vec::<u8>::new());
    let start = Instant::now();
    if unexpected {
        (0..count).for_each(send);
        while worker.progress() {}
        for number in (0..count).rev() {
            assert_eq!(receive(number).wait().unwrap().tag >> 8, number);
        }
    } else {
        let receives = Vec::from_iter((0..count).map(|number| (number, receive(number))));
        for (number, receive) in receives.into_iter().rev() {
            send(number);
            assert_eq!(receive.wait().unwrap().tag >> 8, number);
        }
    }
    start.elapsed().as_secs_f64()
}

fn matching_table() {
    for (queued, unexpected) in [("receives", false), ("messages", true)] {
        for (tags, mask) in [("exact", !0), ("wildcard", !0xff)] {
            let round = |_| [10_000, 100_000].map(|count| matching(count, mask, unexpected));
            let rounds = Vec::from_iter((0..9).map(round));
            let time = median(rounds.iter().map(|[_, many]| many * 1e3).collect());
            let growth = median(rounds.iter().map(|[few, many]| many / few).collect());
            println!("100,000 {queued}, {tags}: {time:.1} ms, {growth:.1} times 10,000");
        }
    }
}

fn greet(from: &Worker, endpoint: &Endpoint, to: &Worker) -> Duration {
    let start = Instant::now();
    let (mut send, mut receive) = (endpoint.send(1, "hi"), to.receive(1, !0, vec![0; 2]));
    while !(send.is_done() && receive.is_done()) {
        from.progress();
        to.progress();
    }
    assert_eq!(receive.wait().unwrap().buffer, b"hi");
    start.elapsed()
}

fn endpoints() {
    const COUNT: usize = 100_000;
    let (near, far) = (worker(), worker());
    let first = near.connect(far.address()).unwrap();
    greet(&near, &first, &far);
    let state = || {
        let start = Instant::now();
        (0..5_000_000).for_each(|_| _ = near.progress());
        let idle = start.elapsed().as_secs_f64() * 200.0;
        let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count();
        (memory("VmRSS:"), descriptors, idle)
    };
    let before = state();
    let many = Vec::from_iter((0..COUNT).map(|_| near.connect(far.address()).unwrap()));
    many.iter()
        .for_each(|endpoint| _ = greet(&near, endpoint, &far));
    let after = state();
    println!(
        "100,000 endpoints: {:.0} B each, {} more descriptors, idle progress {:.1} ns (with one, {:.1})",
        (after.0 - before.0) / COUNT as f64,
        after.1 - before.1,
        after.2,
        before.2,
    );
}

fn flooder() {
    let mut address = Vec::new();
    std::io::stdin().read_to_end(&mut address).unwrap();
    let worker = worker();
    let endpoint = worker
        .connect(&Address::from_bytes(&address).unwrap())
        .unwrap();
    for number in 0..FLOOD {
        let bytes = [number as u8; 1024];
        endpoint.send_blocking(FLOOD_TAGS | number, &bytes).unwrap();
    }
}

fn flood() {
    let (receiver, other) = (worker(), worker());
    let mut child = part("flooder").stdin(Stdio::piped()).spawn().unwrap();
    let address = receiver.address().as_bytes();
    child.stdin.take().unwrap().write_all(address).unwrap();
    while receiver.counters().unexpected_bytes == 0 || receiver.wait(Some(Duration::from_secs(1))) {
        receiver.progress();
    }
    let endpoint = other.connect(receiver.address()).unwrap();
    let greetings = (0..99).map(|_| greet(&other, &endpoint, &receiver).as_secs_f64() * 1e6);
    let greeting = median(greetings.collect());
    for number in 0..FLOOD {
        let mut bytes = [0; 1024];
        let received = receiver.receive_blocking(FLOOD_TAGS, FLOOD_TAGS, &mut bytes);
        assert_eq!(received.unwrap().tag, FLOOD_TAGS | number);
        assert_eq!(bytes, [number as u8; 1024]);
    }
    assert!(child.wait().unwrap().success());
    println!(
        "a flood of 2 GiB: at most {:.0} MiB resident, all in order; another peer's message took {greeting:.1} µs",
        memory("VmHWM:") / MIB
    );
}

/// Each part has a process of its own, so that none finds memory that another has freed.
fn part(name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg(name);
    command
}

fn main() {
    match std::env::args().nth(1).as_deref() {
        Some("matching") => matching_table(),
        Some("endpoints") => endpoints(),
        Some("flood") => flood(),
        Some("flooder") => flooder(),
        _ => {
            for name in ["matching", "endpoints", "flood"] {
                assert!(part(name).status().unwrap().success());
            }
        }
    }
}
