//! Waiting for an endpoint to connect or to end, and socket addresses given by name.

use super::core::{Core, Topic, stopped};
use super::mode::Mode;
use super::{ClientOptions, Endpoint, Listener, Worker};
use crate::{Error, ErrorKind, Result};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{future::poll_fn, task::Waker};

fn resolve(name: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let found = name.to_socket_addrs().map_err(|error| {
        let kind = match error.kind() {
            std::io::ErrorKind::InvalidInput => ErrorKind::InvalidArgument,
            _ => ErrorKind::Unreachable,
        };
        Error::new(kind, format!("cannot resolve HOST:PORT: {error}"))
    })?;
    Ok(found.collect())
}

fn no_address() -> Error {
    Error::invalid("the name stands for no socket address")
}

/// An endpoint that nobody has been given yet. Dropping it gives the attempt up at once.
struct Attempt<M: Mode>(Option<Endpoint<M>>);

impl<M: Mode> Attempt<M> {
    fn succeed(mut self) -> Endpoint<M> {
        self.0.take().expect("only this takes it")
    }
}

impl<M: Mode> Drop for Attempt<M> {
    fn drop(&mut self) {
        if let Some(endpoint) = self.0.take() {
            endpoint.close_by_force();
        }
    }
}

impl<M: Mode> Worker<M> {
    /// As [`listen`](Self::listen), on the first address of a name such as `"localhost:0"` that works.
    pub fn bind(&self, name: impl ToSocketAddrs) -> Result<Listener<M>> {
        let mut last = no_address();
        for address in resolve(name)? {
            match self.listen(address) {
                Ok(listener) => return Ok(listener),
                Err(error) => last = error,
            }
        }
        Err(last)
    }

    /// Connects to a listener, and ends when the server has accepted. It tries each address of a name
    /// such as `"localhost:7000"` in turn, until a server accepts or rejects.
    ///
    /// Dropping the future gives the attempt up, so `tokio::time::timeout` bounds it. A host's name is
    /// looked up in this call, which blocks; `tokio::net::lookup_host` does that on another thread.
    pub fn dial<A: ToSocketAddrs>(
        &self,
        server: A,
    ) -> impl Future<Output = Result<Endpoint<M>>> + use<'_, A, M> {
        self.dial_with(server, ClientOptions::default())
    }

    /// As [`dial`](Self::dial), with options. Dropping the future gives the attempt up.
    pub fn dial_with<A: ToSocketAddrs>(
        &self,
        server: A,
        options: ClientOptions,
    ) -> impl Future<Output = Result<Endpoint<M>>> + use<'_, A, M> {
        let addresses = resolve(server);
        async move {
            let mut last = no_address();
            for address in addresses? {
                last = match self.attempt(address, options) {
                    Ok((attempt, flush)) => match flush.await {
                        Err(failed) if !was_accepted(&failed.error) => failed.error,
                        _ => return Ok(attempt.succeed()),
                    },
                    Err(error) => error,
                };
                if last.kind() == ErrorKind::Rejected {
                    break;
                }
            }
            Err(last)
        }
    }

    /// As [`dial_with`](Self::dial_with), and waits, for at most `timeout` in all.
    pub fn dial_blocking(
        &self,
        server: impl ToSocketAddrs,
        options: ClientOptions,
        timeout: Duration,
    ) -> Result<Endpoint<M>> {
        let (start, mut last) = (Instant::now(), no_address());
        for address in resolve(server)? {
            last = match self.attempt(address, options) {
                Ok((attempt, mut flush)) => {
                    if !flush.wait_at_most(timeout.saturating_sub(start.elapsed())) {
                        let text = format!("{address} did not accept within {timeout:?}");
                        return Err(Error::new(ErrorKind::TimedOut, text));
                    }
                    match flush.wait() {
                        Err(failed) if !was_accepted(&failed.error) => failed.error,
                        _ => return Ok(attempt.succeed()),
                    }
                }
                Err(error) => error,
            };
            if last.kind() == ErrorKind::Rejected {
                break;
            }
        }
        Err(last)
    }

    fn attempt(
        &self,
        server: SocketAddr,
        options: ClientOptions,
    ) -> Result<(Attempt<M>, super::Request<(), M>)> {
        let endpoint = self.connect_to(server, options)?;
        let flush = endpoint.flush();
        Ok((Attempt(Some(endpoint)), flush))
    }
}

/// A server may accept, send and close before the client has looked. What it sent can still be read.
fn was_accepted(error: &Error) -> bool {
    error.kind() == ErrorKind::Closed
}

impl<M: Mode> Endpoint<M> {
    /// Ends when the peer has closed or failed, and gives the reason. Its kind is
    /// [`Closed`](ErrorKind::Closed) for an end in order. Dropping the future changes nothing.
    pub async fn closed(&self) -> Error {
        self.core.with(|core| core.engine.watch(self.id));
        let check = |core: &mut Core<M>, waker: Option<&Waker>| {
            let reason = core.engine.status(self.id).err();
            let reason = reason.or_else(|| core.closed.then(stopped));
            if reason.is_none() {
                core.subscribe(Topic::Failure(self.id), waker);
            }
            reason
        };
        poll_fn(|context| self.core.poll_fairly(context, check)).await
    }
}
