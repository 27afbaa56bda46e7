//! The thread that looks after the process's hubs, and hears of its devices' faults.

use super::hub::Shared;
use crate::verbs::Domain;
use polyrail_plugin_api::{Context, Result};
use polyrail_plugin_kit::{Bell, Interest, Poller, Process, without_signals};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::Instant;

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
    /// The process's helper, which runs only while a hub holds it.
    pub(super) fn get() -> Result<Arc<Self>> {
        static CURRENT: Mutex<Option<(Process, Weak<Helper>)>> = Mutex::new(None);
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let own = current.as_ref().filter(|it| !it.0.is_inherited());
        if let Some(helper) = own.and_then(|it| it.1.upgrade()) {
            return Ok(helper);
        }
        let helper = Arc::new(Self::start()?);
        *current = Some((Process::current(), Arc::downgrade(&helper)));
        Ok(helper)
    }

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
        let Charges { hubs, domains, .. } = &mut *self.desk.charges();
        hubs.retain(|other| !Arc::ptr_eq(other, hub));
        let is_unused =
            |it: &mut Arc<Domain>| hubs.iter().all(|hub| !Arc::ptr_eq(&hub.port.domain, it));
        for domain in domains.extract_if(.., is_unused) {
            self.desk.poller.forget(domain.faults());
        }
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
