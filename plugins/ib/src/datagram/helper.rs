//! The thread that looks after a transport's hubs, and hears of its devices' faults.

use super::hub::Shared;
use crate::verbs::Domain;
use polyrail_plugin_api::{Context, Result};
use polyrail_plugin_kit::{Bell, Interest, Poller, without_signals};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::Instant;

/// Gives a transport one helper, which runs only while a hub holds it.
#[derive(Default)]
pub struct Helpers(Mutex<Weak<Helper>>);

impl Helpers {
    pub(super) fn get(&self) -> Result<Arc<Helper>> {
        let mut current = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(helper) = current.upgrade() {
            return Ok(helper);
        }
        let helper = Arc::new(Helper::start()?);
        *current = Arc::downgrade(&helper);
        Ok(helper)
    }
}

pub(super) struct Helper {
    desk: Arc<Desk>,
    thread: Option<JoinHandle<()>>,
}

struct Desk {
    poller: Poller,
    bell: Bell,
    charges: Mutex<Charges>,
}

#[derive(Default)]
struct Charges {
    hubs: Vec<Arc<Shared>>,
    domains: Vec<Arc<Domain>>,
    dismissed: bool,
}

impl Helper {
    fn start() -> Result<Self> {
        let desk = Arc::new(Desk {
            poller: Poller::new()?,
            bell: Bell::new()?,
            charges: Mutex::default(),
        });
        desk.poller.watch(&desk.bell, 0, Interest::IN)?;
        let (own, builder) = (desk.clone(), thread::Builder::new());
        let thread =
            without_signals(|| builder.name("polyrail-ib".into()).spawn(move || own.run()));
        Ok(Self {
            desk,
            thread: Some(thread.context("cannot start a helper thread")?),
        })
    }

    pub(super) fn adopt(&self, hub: &Arc<Shared>) -> Result<()> {
        let (mut charges, domain) = (self.desk.charges(), &hub.port.domain);
        if !charges
            .domains
            .iter()
            .any(|known| Arc::ptr_eq(known, domain))
        {
            // What happened before there was a hub does not concern it.
            while domain.next_fault().is_some() {}
            self.desk.poller.watch(domain.faults(), 0, Interest::IN)?;
            charges.domains.push(domain.clone());
        }
        self.desk.poller.watch(&hub.channel, 0, Interest::IN)?;
        charges.hubs.push(hub.clone());
        self.call();
        Ok(())
    }

    /// Once this returns, the thread has no hold on the hub.
    pub(super) fn release(&self, hub: &Arc<Shared>) {
        self.desk.poller.forget(&hub.channel);
        (self.desk.charges().hubs).retain(|other| !Arc::ptr_eq(other, hub));
    }

    pub(super) fn call(&self) {
        self.desk.bell.ring();
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.desk.charges().dismissed = true;
        self.call();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Desk {
    fn charges(&self) -> MutexGuard<'_, Charges> {
        self.charges.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        loop {
            self.bell.silence();
            let charges = self.charges();
            if charges.dismissed {
                return;
            }
            for domain in &charges.domains {
                while let Some(fault) = domain.next_fault() {
                    let affected = |hub: &&Arc<Shared>| Arc::ptr_eq(&hub.port.domain, domain);
                    (charges.hubs.iter().filter(affected)).for_each(|hub| hub.suffer(&fault));
                }
            }
            let next = charges.hubs.iter().filter_map(|hub| hub.visit()).min();
            drop(charges);
            (self.poller).wait(next.map(|next| next.saturating_duration_since(Instant::now())));
        }
    }
}
