//! A process with one worker, which a test directs by lines. It answers each with one line, and
//! sleeps on its worker in between, unless it has been told to compute.

mod process;
mod traffic;

use anyhow::{Context as _, Result, bail};
use polyrail::{Address, ClientOptions, Context, Endpoint, Listener, Memory, Permissions, Worker};
use rustix::event::{PollFd, PollFlags, poll};
use std::io::{BufRead, BufReader, stdin};
use std::{cell::Cell, collections::HashMap, rc::Rc, time::Instant};

struct Actor {
    worker: Worker,
    peers: HashMap<String, Endpoint>,
    handler_calls: Rc<Cell<usize>>,
    listener: Option<Listener>,
    regions: Vec<Memory>,
    /// What it has added to the first word of each key's memory.
    added: HashMap<String, u64>,
    pending: Vec<traffic::Pending>,
    files: Vec<std::fs::File>,
    is_computing: bool,
}

impl Actor {
    fn keep(&mut self, name: &str, endpoint: Endpoint) {
        let calls = self.handler_calls.clone();
        endpoint.on_failure(move |_| calls.set(calls.get() + 1));
        self.peers.insert(name.to_owned(), endpoint);
    }

    fn offer(&mut self, region: Memory) -> String {
        let key = hex::encode(region.packed_key());
        self.regions.push(region);
        key
    }

    fn ask(&mut self, words: &[&str]) -> Result<String> {
        let (context, access) = (self.worker.context(), Permissions::READ_WRITE);
        Ok(match *words {
            ["address"] => hex::encode(self.worker.address().as_bytes()),
            ["allocate", size] => self.offer(context.allocate(size.parse()?, access)?),
            ["register", size] => self.offer(context.register(vec![0; size.parse()?], access)?),
            ["first-word"] => self.regions[0].load(0)?.to_string(),
            ["lanes", peer] => {
                let lanes = self.peers[peer].lanes()?.lanes.into_iter();
                Vec::from_iter(lanes.map(|it| format!("{}/{}", it.transport, it.device))).join(" ")
            }
            ["flows", peer] => {
                let lanes = self.peers[peer].lanes()?.lanes.into_iter();
                lanes.map(|lane| lane.flows).sum::<usize>().to_string()
            }
            ["flush", peer] => self.peers[peer].flush().wait().map(|_| "ok".to_owned())?,
            ["handler-calls"] => self.handler_calls.get().to_string(),
            ["failed-peers"] => self.worker.counters().failed_peers.to_string(),
            ["listen"] => {
                let listener = self.worker.listen("127.0.0.1:0".parse()?)?;
                self.listener.insert(listener).address().to_string()
            }
            ["listen", address] => {
                let listener = self.worker.listen(address.parse()?)?;
                self.listener.insert(listener).address().to_string()
            }
            ["has-request"] => {
                let listener = self.listener.as_ref().context("no listener")?;
                listener.try_next().is_some().to_string()
            }
            ["settle"] => Vec::from_iter(self.pending.drain(..).map(|end| end())).join(" "),
            ["fork"] => process::fork_a_lingering_child()?.to_string(),
            ["forge", count] => process::forge(count.parse()?),
            _ => self.obey(words).map(|()| "ok".to_owned())?,
        })
    }

    fn obey(&mut self, words: &[&str]) -> Result<()> {
        let worker = &self.worker;
        let key = |text| anyhow::Ok(worker.remote_key(&hex::decode(text)?)?);
        match *words {
            ["connect", peer, address] => {
                let address = Address::from_bytes(&hex::decode(address)?)?;
                self.keep(peer, worker.connect(&address)?);
            }
            ["dial", peer, server] => {
                let endpoint = worker.connect_to(server.parse()?, ClientOptions::default())?;
                self.keep(peer, endpoint);
            }
            ["accept", peer] => {
                let request = self
                    .listener
                    .as_ref()
                    .context("no listener")?
                    .next_blocking()?;
                self.keep(peer, worker.accept(request)?);
            }
            ["send", peer, channel, count, size] => {
                let (channel, count, size) = (channel.parse()?, count.parse()?, size.parse()?);
                traffic::send(&self.peers[peer], channel, count, size)?;
            }
            ["receive", channel, count, size] => {
                traffic::receive(worker, channel.parse()?, count.parse()?, size.parse()?)?;
            }
            ["send-and-count", peer, packed, count, size] => {
                let (count, size) = (count.parse()?, size.parse()?);
                let added = self.added.entry(packed.to_owned()).or_default();
                traffic::send_and_count(&self.peers[peer], (&key(packed)?, *added), count, size)?;
                *added += count;
            }
            ["put-and-get", peer, packed] => {
                traffic::put_and_get(&self.peers[peer], &key(packed)?)?
            }
            ["start-large-send", peer] => self.pending.push(traffic::large_send(&self.peers[peer])),
            ["start-large-receive"] => self.pending.push(traffic::large_receive(worker)),
            ["start-each-kind", peer, packed] => {
                self.pending
                    .extend(traffic::each_kind(&self.peers[peer], &key(packed)?));
            }
            ["start-close", peer] => {
                let endpoint = self.peers.remove(peer).context("no such peer")?;
                self.pending.push(traffic::pending(endpoint.close()));
            }
            ["start-filling", peer, packed] => {
                let key = key(packed)?;
                (self.pending).extend(traffic::fill(worker, &self.peers[peer], &key));
            }
            ["check-filled"] => traffic::check_filled(&self.regions[0])?,
            ["compute"] => self.is_computing = true,
            ["use-up-descriptors"] => self.files = process::use_up_descriptors()?,
            ["free-descriptors"] => self.files.clear(),
            ["limit-memory", spare] => process::limit_memory(spare.parse()?)?,
            ["forbid-cma"] => process::forbid_cma()?,
            _ => bail!("unknown command {words:?}"),
        }
        Ok(())
    }
}

/// With the tls module linked in, beside shm and tcp.
fn context() -> polyrail::Result<Context> {
    let tls = ("tls", polyrail_plugin_api::entry!(polyrail_tls::module));
    Context::with_modules(polyrail::Config::load()?, &[tls])
}

fn main() -> Result<()> {
    let start = Instant::now();
    let mut actor = Actor {
        worker: Worker::new(&context()?)?,
        peers: HashMap::new(),
        handler_calls: Rc::default(),
        listener: None,
        regions: Vec::new(),
        added: HashMap::new(),
        pending: Vec::new(),
        files: Vec::new(),
        is_computing: false,
    };
    println!("{}", start.elapsed().as_micros());
    let (mut input, events) = (BufReader::new(stdin()), actor.worker.descriptor()?);
    loop {
        while input.buffer().is_empty() && !actor.is_computing {
            let sleeps = !actor.worker.progress() && actor.worker.arm()?;
            let mut both = [
                PollFd::new(input.get_ref(), PollFlags::IN),
                PollFd::new(&events, PollFlags::IN),
            ];
            let timeout = (!sleeps).then(Default::default);
            rustix::io::retry_on_intr(|| poll(&mut both, timeout.as_ref()))?;
            if !both[0].revents().is_empty() {
                break;
            }
        }
        let mut line = String::new();
        if input.read_line(&mut line)? == 0 {
            return Ok(());
        }
        match actor.ask(&Vec::from_iter(line.split_whitespace())) {
            Ok(answer) => println!("{answer}"),
            Err(error) => println!("error: {}", error.to_string().replace('\n', " ")),
        }
    }
}
