//! A worker's end, in order or after a panic.

use super::Worker;
use crate::event::Event;
use crate::ids::PeerId;
use crate::iface::NullSink;
use crate::proto::{abort, flush, landing, pending, tag};
use crate::{Error, ErrorKind, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

/// How long a stopping worker waits for acknowledgements that only the peer's program can give,
/// because the transport cannot say what it has delivered.
const PEERS_WORD: Duration = Duration::from_secs(1);

pub(super) enum Stage {
    Running,
    Stopping(Instant),
    Stopped(Error),
}

#[cold]
pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the worker was closed")
}

impl Worker {
    pub(super) fn require_running(&self) -> Result<()> {
        match &self.stage {
            Stage::Running => Ok(()),
            Stage::Stopping(_) => Err(stopped()),
            Stage::Stopped(error) => Err(error.clone()),
        }
    }

    /// Takes the worker's end as far as it can go without waiting, and says whether it is over.
    pub fn try_stop(&mut self) -> bool {
        let error = stopped();
        let since = match self.stage {
            _ if self.process != std::process::id() => return true,
            Stage::Stopped(_) => return true,
            Stage::Stopping(since) => {
                self.ifaces.schedule.hurry();
                self.progress(&mut ());
                since
            }
            Stage::Running => {
                tag::close(&mut self.rx, &error);
                for peer in self.rx.peers.ids() {
                    abort::abandon_all(&mut self.tx(), peer, &error);
                }
                self.do_deferred();
                Instant::now()
            }
        };
        self.stage = Stage::Stopping(since);
        let peers = self.rx.peers.ids();
        if peers
            .iter()
            .filter(|&&peer| self.must_wait_for(peer, since))
            .count()
            > 0
        {
            self.send_backlogs(0);
            return false;
        }
        peers.into_iter().for_each(|peer| self.cut(peer, &error));
        for iface in 0..self.ifaces.len() {
            self.close_iface(iface, &error.to_string());
        }
        self.do_deferred();
        while self.rx.is_copying() {
            pending::progress_all(&mut self.tx());
        }
        self.rx
            .events
            .retain(|event| matches!(event, Event::Completed(_) | Event::Piece(_)));
        self.stage = Stage::Stopped(error);
        for (iface, local) in self.rx.locals.iter().enumerate() {
            let (sent, received) = self.rx.report.meter.frames(iface);
            if sent + received > 0 {
                polyrail_log::info!(
                    "{} sent {sent} frames and received {received}",
                    local.name()
                );
            }
        }
        true
    }

    /// A plugin delivers what it has taken even as it closes. But only this worker could send it
    /// again if a rail were lost, so a peer with several is waited for.
    fn must_wait_for(&mut self, id: PeerId, since: Instant) -> bool {
        // Its puts are another matter, as it drops them.
        if self.rx.peers[id].life.is_open() && !landing::confirm_all(&mut self.rx, id) {
            return true;
        }
        let peer = &self.rx.peers[id];
        let protected = peer
            .route
            .connections()
            .find(|&it| self.rx.connections[it].retransmit().is_some());
        let Some(connection) = protected.filter(|_| peer.life.is_open()) else {
            return false;
        };
        let tx = &mut self.tx();
        if flush::is_delivered(tx, id)
            || (since.elapsed() > PEERS_WORD && tx.wire().needs_peers_word(connection))
        {
            return false;
        }
        flush::probe(tx, id);
        true
    }

    /// Runs a call in which a panic fails the worker, and no more. `failed` then gives the result.
    #[inline(always)]
    pub fn guard<R>(
        &mut self,
        run: impl FnOnce(&mut Self) -> R,
        failed: impl FnOnce(Error) -> R,
    ) -> R {
        match catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            || run(self),
        )) {
            Ok(result) => result,
            Err(panic) => failed(self.collapse(panic)),
        }
    }

    /// Fails everything after a panic in the host, and gives the error.
    #[cold]
    #[inline(never)]
    fn collapse(&mut self, panic: Box<dyn std::any::Any + Send>) -> Error {
        let cause =
            (panic.downcast_ref::<String>().map(String::as_str)).or(panic.downcast_ref().copied());
        let error = Error::new(
            ErrorKind::System,
            format!(
                "the worker has failed: it panicked: {}",
                cause.unwrap_or("no message")
            ),
        );
        self.stage = Stage::Stopped(error.clone());
        for iface in 0..self.ifaces.len() {
            if let Some(plugin) = self.ifaces.retire(iface, &mut self.rx.connections) {
                plugin.close(&mut NullSink(|_| {}));
            }
        }
        (self.lobby, self.directory, self.upkeep) = (
            Default::default(),
            Default::default(),
            super::upkeep::Upkeep::new(),
        );
        abort::collapse(&mut self.rx, &error);
        self.ifaces.fire();
        error
    }
}
