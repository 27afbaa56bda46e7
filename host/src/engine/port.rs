//! A worker's open interfaces, and the ear it lends to their plugins.

use super::{Engine, loopback};
use crate::lanes::{Local, Rejection};
use crate::protocol::{LinkId, Phase, State};
use crate::{Context, Error, Result};
use polyrail_loader::abi::{ConnectionId, Flow, ListenerId, Placement, Token};
use polyrail_loader::driver::{self, Device, Handler, Interface, Plugin, Transport};
use polyrail_topology::CpuSet;
use std::{sync::Arc, time::Instant};

/// The most connections that may wait to prove themselves, besides the peers that are expected.
const MAX_STRANGERS: u64 = 4096;

pub(super) struct Port {
    /// `None` once it has failed or closed.
    pub interface: Option<Interface>,
    pub address: Vec<u8>,
    pub has_manager: bool,
    /// Whether an idle poll costs about as little as a function call.
    pub cheap: bool,
    /// Whether every progress call polls it.
    pub hot: bool,
    /// Whether anything has moved since the last housekeeping.
    pub stirred: bool,
    pub last_stirred: Option<Instant>,
}

fn open(transport: &Arc<Transport>, device: &Device) -> driver::Result<Port> {
    let interface = Interface::open(transport, device)?;
    let address = match interface.address() {
        Ok(address) => address.to_vec(),
        Err(error) => {
            interface.close(&mut Deaf);
            return Err(error);
        }
    };
    Ok(Port {
        interface: Some(interface),
        address,
        has_manager: transport.has_manager(),
        cheap: device.costs.poll_ns < 100,
        hot: false,
        stirred: false,
        last_stirred: None,
    })
}

fn open_loopback() -> driver::Result<(Port, Local)> {
    let transport = Plugin::new(polyrail_plugin_api::entry!(loopback::module))?.start(0, &[])?;
    let device = transport
        .devices()
        .into_iter()
        .flatten()
        .next()
        .unwrap_or_default();
    let local = Local::new(u16::MAX, transport.name(), &device, false);
    Ok((open(&transport, &device)?, local))
}

/// The open interfaces, and why the context's other devices are not.
type Opened = (Vec<(Port, Local)>, Vec<Rejection>);

/// Opens the loopback port, then the devices of each transport that serve this thread best. One
/// that fails is skipped.
pub(super) fn open_all(context: &Context) -> Result<Opened> {
    let loopback =
        open_loopback().map_err(|error| Error::from_plugin("cannot make a worker", &error))?;
    let resources = context.resources();
    let locals = (0..u16::MAX).zip(resources).map(|(index, resource)| {
        let (transport, device) = (&resource.transport, &resource.device);
        Local::new(
            index,
            transport.name(),
            device,
            transport.has_registration(),
        )
    });
    let (mut opened, unopened) = context.site().open_best(
        locals.collect(),
        CpuSet::of_this_thread,
        context.tuning(),
        |local| {
            let resource = &resources[usize::from(local.resource)];
            let pin_buffers = || open(&resource.transport, &resource.device);
            context
                .registrations()
                .with_room(pin_buffers)
                .map_err(|error| {
                    let topic = format!("{} is skipped", local.name());
                    crate::notice::warn_once(&topic, &format!("{topic}: {error}"));
                    format!("it failed to open: {error}")
                })
        },
    );
    crate::fallback::check_opened(context, opened.iter().map(|it| &it.1), &unopened)?;
    opened.insert(super::LOOPBACK, loopback);
    Ok((opened, unopened))
}

impl Engine {
    /// Ends a port and all its links.
    #[cold]
    pub(super) fn close_port(&mut self, port: usize, reason: &str) {
        let links = Vec::from_iter(
            self.state
                .links
                .iter()
                .filter(|(_, link)| link.port == port)
                .map(|(id, _)| id),
        );
        for link in links {
            self.state.lose_link(link, reason.to_owned());
        }
        self.schedule.cool(&mut self.ports, port);
        self.express.forget(port);
        if let Some(interface) = self.ports[port].interface.take() {
            self.sleep.forget(&interface);
            interface.close(&mut Ear {
                state: &mut self.state,
                port,
            });
        }
    }

    #[cold]
    pub(super) fn fail_port(&mut self, port: usize, error: &driver::Error) {
        polyrail_log::error!("{} has failed: {error}", self.state.locals[port].name());
        self.close_port(port, error.message());
    }
}

/// Passes one interface's reports to the protocols.
pub(super) struct Ear<'a> {
    pub state: &'a mut State,
    pub port: usize,
}

impl Ear<'_> {
    #[inline(never)]
    pub fn any_message(&mut self, connection: ConnectionId, header: &[u8], payload: &[u8]) -> Flow {
        self.link(connection).map_or(Flow::MORE, |link| {
            self.state.links[link].meter.count_received(payload.len());
            self.state.receive(link, header, payload)
        })
    }

    #[inline]
    fn link(&self, connection: ConnectionId) -> Option<LinkId> {
        let id = connection.0 as usize;
        self.state
            .links
            .get(id)
            .filter(|link| link.port == self.port)
            .map(|_| id)
    }
}

// SAFETY: each placement is recorded as a loan, and the protocols neither free nor give back its
// memory while the loan lasts.
unsafe impl Handler for Ear<'_> {
    fn accepted(&mut self, listener: ListenerId) -> Option<ConnectionId> {
        if self.state.strangers as u64
            >= MAX_STRANGERS.saturating_add(self.state.context.tuning().expected_peers)
        {
            return None;
        }
        let phase = Phase::Stranger {
            since: Instant::now(),
            listener,
            address: Vec::new(),
        };
        Some(ConnectionId(
            self.state.add_link(self.port, None, phase) as u32
        ))
    }

    #[inline(always)]
    fn message(&mut self, connection: ConnectionId, header: &[u8], payload: &[u8]) -> Flow {
        let inlet = self.state.inlet(self.port, connection.0 as usize);
        match inlet.is_some_and(|mut inlet| inlet.receive(header, payload, |_, _| false)) {
            true => self.state.appetite(),
            false => self.any_message(connection, header, payload),
        }
    }

    fn place(&mut self, connection: ConnectionId, header: &[u8], payload_len: usize) -> Placement {
        let Some(link) = self.link(connection) else {
            return Deaf.place(connection, header, payload_len);
        };
        self.state.links[link].meter.count_received(payload_len);
        let (span, purpose) = self.state.locate(link, header, payload_len);
        Placement {
            data: span.data,
            length: span.length,
            token: self.state.lend(link, purpose),
        }
    }

    #[inline]
    fn completed(&mut self, token: Token, result: driver::Result<u64>) {
        self.state.take_back(token, result);
    }

    fn lost(&mut self, connection: ConnectionId, reason: String) {
        if let Some(link) = self.link(connection) {
            self.state.lose_link(link, reason);
        }
    }
}

/// Hears an interface that has no links.
struct Deaf;

// SAFETY: it places nothing.
unsafe impl Handler for Deaf {
    fn accepted(&mut self, _: ListenerId) -> Option<ConnectionId> {
        None
    }

    fn message(&mut self, _: ConnectionId, _: &[u8], _: &[u8]) -> Flow {
        Flow::MORE
    }

    fn place(&mut self, _: ConnectionId, _: &[u8], _: usize) -> Placement {
        Placement {
            data: std::ptr::null_mut(),
            length: 0,
            token: Token(u64::MAX),
        }
    }

    fn completed(&mut self, _: Token, _: driver::Result<u64>) {}

    fn lost(&mut self, _: ConnectionId, _: String) {}
}
