//! A snapshot in Prometheus's text format. Peers are summed, so that a large job makes few series.

use std::collections::BTreeMap;
use std::fmt::Display;

use polyrail::stat::{Counter, Figure, Figures, Snapshot, WorkerStat};

use super::hex;

type Labels<'a> = [(&'a str, &'a str)];

/// Each metric's lines, which the format wants together.
#[derive(Default)]
struct Metrics(BTreeMap<String, Vec<String>>);

fn escape(value: &str) -> String {
    value
        .replace('\\', r"\\")
        .replace('"', "\\\"")
        .replace('\n', r"\n")
}

impl Metrics {
    fn sample(&mut self, name: &str, kind: &str, help: &str, labels: &Labels, value: impl Display) {
        let name = format!("polyrail_{name}");
        let labels = labels
            .iter()
            .map(|(key, value)| format!("{key}=\"{}\"", escape(value)));
        let line = format!("{name}{{{}}} {value}", Vec::from_iter(labels).join(","));
        let heading = |name: &String| vec![format!("# HELP {name} {help}\n# TYPE {name} {kind}")];
        self.0.entry(name).or_insert_with_key(heading).push(line);
    }

    fn gauge(&mut self, name: &str, help: &str, labels: &Labels, value: impl Display) {
        self.sample(name, "gauge", help, labels, value);
    }

    fn figures(&mut self, figures: Vec<Figure>, labels: &Labels) {
        for Figure {
            name,
            help,
            is_counter,
            value,
        } in figures
        {
            if is_counter {
                self.sample(&format!("{name}_total"), "counter", help, labels, value);
            } else {
                self.gauge(name, help, labels, value);
            }
        }
    }

    fn worker(&mut self, pid: &str, worker: &WorkerStat) {
        let id = hex(worker.id);
        let own = [("pid", pid), ("worker", &id)];
        self.figures(worker.load.figures(), &own);
        let mut load = polyrail::stat::PeerLoad::default();
        for peer in &worker.peers {
            load.endpoints = load.endpoints.saturating_add(peer.load.endpoints);
            load.queued_operations = load
                .queued_operations
                .saturating_add(peer.load.queued_operations);
        }
        self.figures(load.figures(), &own);
        self.gauge(
            "peers",
            "Remote workers that are known.",
            &own,
            worker.peers.len(),
        );
        self.gauge(
            "asleep",
            "1 if the worker waits on its descriptor.",
            &own,
            u8::from(worker.asleep),
        );
        let idle = worker.since_progress.as_secs_f64();
        self.gauge(
            "since_progress_seconds",
            "Time since the worker last looked for work.",
            &own,
            idle,
        );
        for it in &worker.interfaces {
            let labels = [
                own[0],
                own[1],
                ("transport", &it.transport),
                ("device", &it.device),
            ];
            self.figures(it.traffic.figures(), &labels);
            let help = "1 if the interface encrypts all that it carries.";
            self.gauge("encrypted", help, &labels, u8::from(it.encrypted));
            for counter in &it.counters {
                self.plugin_counter(&it.transport, counter, &labels);
            }
        }
    }

    fn plugin_counter(&mut self, transport: &str, counter: &Counter, labels: &Labels) {
        let name = format!("plugin_{transport}_{}", counter.name);
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let help = counter
            .help
            .replace('\\', r"\\")
            .replace(char::is_control, " ");
        match counter.is_total {
            true => self.sample(
                &format!("{name}_total"),
                "counter",
                &help,
                labels,
                counter.value,
            ),
            false => self.gauge(&name, &help, labels, counter.value),
        }
    }
}

pub fn describe(pid: u32, snapshot: &Snapshot) -> String {
    let (mut metrics, pid) = (Metrics::default(), pid.to_string());
    for (index, context) in snapshot.contexts.iter().enumerate() {
        let index = index.to_string();
        let own = [("pid", &pid[..]), ("context", &index)];
        metrics.figures(context.memory.figures(), &own);
        for it in &context.modules {
            let path = it.path.as_deref().unwrap_or("");
            let labels = [
                own[0],
                own[1],
                ("module", &it.name),
                ("state", &it.state),
                ("path", path),
            ];
            metrics.gauge("module_info", "What became of each module.", &labels, 1);
        }
    }
    snapshot
        .workers()
        .for_each(|worker| metrics.worker(&pid, worker));
    Vec::from_iter(metrics.0.into_values().flatten()).join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_plugins_words_stay_text() {
        let counter = super::Counter {
            name: "a{b} 1\n".to_owned(),
            help: "one\ntwo\\".to_owned(),
            is_total: true,
            value: 7,
        };
        let mut metrics = super::Metrics::default();
        metrics.plugin_counter("x", &counter, &[]);
        let name = "polyrail_plugin_x_a_b__1__total";
        let heading = format!("# HELP {name} one two\\\\\n# TYPE {name} counter");
        assert_eq!(metrics.0[name], [heading, format!("{name}{{}} 7")]);
    }

    #[test]
    fn a_label_cannot_end_its_line_or_its_quotes() {
        assert_eq!(super::escape("a\"} 1\nb\\"), r#"a\"} 1\nb\\"#);
    }
}
