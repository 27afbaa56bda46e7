//! The conversation that sets tests up: lines of JSON on a socket that carries no measured data.
//!
//! A thread reads the socket and sorts its lines into channels, so a measuring loop can look for
//! word from its peer, or for its death, without a system call.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use super::case::{Case, MAX_THREADS};

const MAX_LINE: u64 = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// The client starts a case.
    Case(Box<Case>),
    /// The client has no more cases.
    Finished,
    /// A thread introduces its worker and memory.
    Hello { address: Vec<u8>, key: Vec<u8> },
    /// The client starts a round of iterations. The last round is the measured one.
    Round { iterations: u64, last: bool },
    /// A thread has reached a barrier.
    Arrived,
    /// A side gives up.
    Failed(String),
}

/// The socket's writing end, and why the conversation is over, if it is.
struct Shared {
    socket: Mutex<File>,
    ended: OnceLock<String>,
}

/// One thread's conversation with its counterpart.
pub struct Channel {
    index: usize,
    inbox: Receiver<Message>,
    shared: Arc<Shared>,
}

/// The channel of the main thread, and one for each measuring thread.
pub fn open(reader: OwnedFd, writer: OwnedFd) -> Result<(Channel, Vec<Channel>)> {
    let reader = File::from(reader);
    let shared = Arc::new(Shared {
        socket: Mutex::new(writer.into()),
        ended: OnceLock::new(),
    });
    let channel = |index| {
        let (sender, inbox) = mpsc::channel();
        (
            sender,
            Channel {
                index,
                inbox,
                shared: shared.clone(),
            },
        )
    };
    let (senders, mut channels): (Vec<_>, Vec<_>) = (0..=MAX_THREADS).map(channel).unzip();
    std::thread::Builder::new().spawn(move || {
        let Err(cause) = sort(reader, &senders);
        let _ = shared.ended.set(format!("{cause:#}"));
    })?;
    Ok((channels.remove(0), channels))
}

fn sort(socket: File, senders: &[Sender<Message>]) -> Result<std::convert::Infallible> {
    const FOREIGN: &str = "the peer is not this version of `polyrail perf` \
        (for a stock ucx_perftest, start both sides with `polyrail run`)";
    let mut socket = BufReader::new(socket);
    loop {
        // Other programs send no newline, and would be waited for without end.
        match socket.fill_buf().map(<[u8]>::first) {
            Ok(Some(b'[')) => {}
            Ok(Some(_)) => bail!(FOREIGN),
            Ok(None) | Err(_) => bail!("the peer has gone away"),
        }
        let mut line = Vec::new();
        (&mut socket).take(MAX_LINE).read_until(b'\n', &mut line)?;
        match serde_json::from_slice::<(usize, Message)>(&line).context(FOREIGN)? {
            (_, Message::Failed(cause)) => {
                bail!("the peer failed: {}", cause.replace(char::is_control, " "))
            }
            (index, message) => senders.get(index).context(FOREIGN)?.send(message)?,
        }
    }
}

impl Channel {
    pub fn send(&self, message: &Message) -> Result<()> {
        let mut line = serde_json::to_vec(&(self.index, message))?;
        line.push(b'\n');
        let mut socket = self.shared.socket.lock().map_err(|_| self.ending())?;
        socket.write_all(&line).map_err(|_| self.ending())
    }

    pub fn receive(&self) -> Result<Message> {
        self.inbox.recv().map_err(|_| self.ending())
    }

    pub fn try_receive(&self) -> Result<Option<Message>> {
        match self.inbox.try_recv() {
            Ok(message) => Ok(Some(message)),
            Err(TryRecvError::Empty) => self.check().map(|()| None),
            Err(TryRecvError::Disconnected) => Err(self.ending()),
        }
    }

    /// Fails once either side has given up.
    pub fn check(&self) -> Result<()> {
        self.shared
            .ended
            .get()
            .map_or(Ok(()), |_| Err(self.ending()))
    }

    /// Stops every thread on both sides.
    pub fn give_up(&self, cause: &Error) {
        let cause = format!("{cause:#}");
        let _ = self.shared.ended.set(cause.clone());
        let _ = self.send(&Message::Failed(cause));
    }

    /// Why the peer closed its worker, if it says so soon.
    pub fn last_words(&self) -> Option<Error> {
        while self.inbox.recv_timeout(Duration::from_secs(1)).is_ok() {}
        self.check().err()
    }

    fn ending(&self) -> Error {
        let cause = self.shared.ended.get();
        anyhow!("{}", cause.map_or("the peer has gone away", String::as_str))
    }
}

/// The error for a message that does not belong where it came.
pub fn out_of_turn() -> Error {
    anyhow!("the peer spoke out of turn")
}
