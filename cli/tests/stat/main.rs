//! `polyrail stat`, reading this very process while it waits for the command.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use polyrail::raw::{Buffer, EndpointId, Engine, Event};
use polyrail::{Config, Context, Permissions};
use serde_json::Value;

static PAYLOAD: [u8; 1000] = [7; 1000];

fn stat(pid: u32, flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_polyrail"));
    command.arg("stat").arg(pid.to_string()).args(flags);
    command
}

fn own(flags: &[&str]) -> String {
    let output = stat(std::process::id(), flags).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn id(engine: &Engine) -> String {
    format!("{:016x}", engine.address().worker_id())
}

/// The JSON of an engine's context, and its own.
fn described(engine: &Engine) -> (Value, Value) {
    let all: Value = serde_json::from_str(&own(&["--json"])).unwrap();
    let contexts = all["contexts"].as_array().unwrap().iter();
    let mut workers = contexts.flat_map(|it| {
        it["workers"]
            .as_array()
            .unwrap()
            .iter()
            .map(move |worker| (it, worker))
    });
    let (context, worker) = workers
        .find(|(_, worker)| worker["id"] == id(engine))
        .unwrap();
    (context.clone(), worker.clone())
}

fn with<'a>(list: &'a Value, key: &str, value: &str) -> &'a Value {
    list.as_array()
        .unwrap()
        .iter()
        .find(|it| it[key] == value)
        .unwrap()
}

fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Lets an engine fall asleep, which brings its queues' depths up to date.
fn settle(engine: &mut Engine) {
    until(|| {
        engine.progress();
        while engine.next_event().is_some() {}
        engine.arm().unwrap()
    });
}

/// Two engines, of which the first has sent the second three payloads over shm.
fn pair() -> (Engine, Engine, EndpointId) {
    let mut config = Config::defaults();
    config.set("modules", "shm").unwrap();
    // The thread would empty the queues that these tests look at.
    config.set("progress.background", "false").unwrap();
    let context = Context::with_config(config).unwrap();
    let [mut a, mut b] = [(); 2].map(|()| Engine::new(&context).unwrap());
    let endpoint = a.connect(b.address()).unwrap();
    for tag in 0..3 {
        // SAFETY: the bytes are static.
        let _ = a.send(
            endpoint,
            tag,
            unsafe { Buffer::new(PAYLOAD.as_ptr(), 1000) },
            0,
        );
    }
    until(|| {
        a.progress();
        b.progress();
        b.probe(2, u64::MAX, false).is_some()
    });
    (a, b, endpoint)
}

#[test]
fn json_tells_of_modules_lanes_queues_and_memory() {
    let (a, mut b, _) = pair();
    let _ = b.receive(9, u64::MAX, Buffer::empty(), 0);
    settle(&mut b);
    let memory = a.context().allocate(5000, Permissions::READ).unwrap();

    let (context, sender) = described(&a);
    assert_eq!(with(&context["modules"], "name", "shm")["state"], "loaded");
    assert_eq!(
        with(&context["modules"], "name", "tcp")["state"],
        "disabled"
    );
    assert!(context["regions"] == 1 && context["region_bytes"] == 5000);
    let peer = with(&sender["peers"], "id", &id(&b));
    assert!(
        peer["state"] == "connected" && peer["endpoints"] == 1,
        "{peer}"
    );
    let lane = with(&peer["lanes"], "role", "messages");
    assert!(
        lane["transport"] == "shm" && lane["remote_device"] == "memory",
        "{lane}"
    );
    assert_eq!(lane["sent_bytes"], 3000);

    drop(memory);
    let (context, receiver) = described(&b);
    assert_eq!(context["region_bytes"], 0);
    assert_eq!(
        with(&receiver["interfaces"], "transport", "shm")["received_bytes"],
        3000
    );
    assert!(receiver["posted_receives"] == 1 && receiver["unexpected_messages"] == 3);
    assert_eq!(receiver["asleep"], true);
}

#[test]
fn a_full_lane_shows_its_queue_until_it_drains() {
    let (mut a, mut b, endpoint) = pair();
    for _ in 0..2000 {
        let _ = a.send(endpoint, 5, Buffer::empty(), 0);
    }
    let queued = |a: &mut Engine| {
        settle(a);
        described(a).1["peers"][0]["queued_operations"]
            .as_u64()
            .unwrap()
    };
    assert!(queued(&mut a) > 1000);
    let _ = a.send(endpoint, 6, Buffer::empty(), 0);
    until(|| {
        a.progress();
        b.progress();
        b.probe(6, u64::MAX, false).is_some()
    });
    assert_eq!(queued(&mut a), 0);
}

#[test]
fn traffic_outlives_its_lane_and_failures_keep_their_cause() {
    let (mut a, b, _) = pair();
    let gone = Engine::new(a.context()).unwrap().address().clone();
    drop(b);
    let endpoint = a.connect(&gone).unwrap();
    let _ = a.send(endpoint, 0, Buffer::empty(), 0);
    let mut failures = 0;
    until(|| {
        a.progress();
        failures += usize::from(matches!(a.next_event(), Some(Event::EndpointFailed(..))));
        failures == 2
    });
    settle(&mut a);

    let worker = described(&a).1;
    assert_eq!(worker["peers"], serde_json::json!([]));
    assert_eq!(
        with(&worker["interfaces"], "transport", "shm")["sent_bytes"],
        3000
    );
    assert_eq!(worker["failed_peers"], 1, "an orderly close is no failure");
    let cause = a.status(endpoint).unwrap_err().to_string();
    assert_eq!(worker["failures"][0]["cause"], cause);
    assert!(own(&[]).contains(&cause));
}

#[test]
fn prometheus_declares_each_metric_once_before_its_samples() {
    let (a, _b, _) = pair();
    let text = own(&["--prometheus"]);
    let labels = format!(r#"pid="{}",worker="{}""#, std::process::id(), id(&a));
    let sample =
        format!(r#"polyrail_sent_bytes_total{{{labels},transport="shm",device="memory"}} 3000"#);
    assert!(text.lines().any(|line| line == sample), "{text}");
    let mut declared = Vec::new();
    for line in text.lines().filter(|line| !line.starts_with("# HELP")) {
        if let Some((name, kind)) = line
            .strip_prefix("# TYPE ")
            .and_then(|it| it.split_once(' '))
        {
            assert!(!declared.contains(&name) && name.ends_with("_total") == (kind == "counter"));
            declared.push(name);
        } else {
            assert_eq!(line.split('{').next(), declared.last().copied());
        }
    }
}

#[test]
fn watching_adds_rates_and_ends_with_its_reader() {
    let _pair = pair();
    let mut command = stat(std::process::id(), &["--watch", "--interval", "0.01"]);
    let mut watcher = command.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watcher.stdout.take().unwrap()).lines();
    assert!(
        lines
            .take(10_000)
            .any(|line| line.unwrap().contains("OUT/S"))
    );
    assert!(watcher.wait().unwrap().success());
}

#[test]
fn other_processes_get_an_error_that_says_why() {
    let mut plain = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let complaint = |pid| {
        let output = stat(pid, &[]).output().unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(complaint(plain.id()).contains("has no Polyrail context"));
    plain.wait().unwrap();
    assert!(complaint(u32::MAX).contains("there is no process"));
}
