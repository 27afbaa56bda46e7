//! The peers in an endpoint's table, which connections to one peer share.
#![forbid(unsafe_code)]

use crate::fabric::{Address, Domain, Endpoint};
use crate::wire::EndpointName;
use polyrail_plugin_api::Result;
use rustc_hash::FxHashMap;
use slab::Slab;
use std::collections::VecDeque;

/// How many unused entries stay. Removing one ends the provider's own connection to that peer,
/// and with it whatever a new connection from there has sent, so only the stalest go.
const MOST_IDLE: usize = 32;

/// One use of an entry, which must be given to [`Routes::release`].
#[derive(Debug)]
pub struct Route {
    pub address: Address,
    index: usize,
}

struct Entry {
    peer: EndpointName,
    address: Address,
    users: usize,
}

#[derive(Default)]
pub struct Routes {
    entries: Slab<Entry>,
    by_name: FxHashMap<Vec<u8>, usize>,
    /// The longest unused first.
    idle: VecDeque<usize>,
}

impl Routes {
    pub fn find<T>(
        &mut self,
        domain: &mut Domain,
        endpoint: &mut Endpoint<T>,
        peer: &EndpointName,
    ) -> Result<Route> {
        let mut found = self.by_name.get(&peer.name).copied();
        if let Some(index) = found.filter(|&index| self.entries[index].users == 0) {
            self.idle.retain(|&other| other != index);
            // The provider's state for this name is about a process that has gone.
            if self.entries[index].peer.nonce != peer.nonce {
                self.remove(domain, endpoint, index);
                found = None;
            }
        }
        while self.idle.len() > MOST_IDLE
            && let Some(stalest) = self.idle.pop_front()
        {
            self.remove(domain, endpoint, stalest);
        }
        let index = match found {
            Some(index) => index,
            None => {
                let (address, peer) = (endpoint.insert(domain, &peer.name)?, peer.clone());
                self.by_name
                    .insert(peer.name.clone(), self.entries.vacant_key());
                self.entries.insert(Entry {
                    peer,
                    address,
                    users: 0,
                })
            }
        };
        let entry = &mut self.entries[index];
        entry.users += 1;
        Ok(Route {
            address: entry.address,
            index,
        })
    }

    /// Another use of the same entry.
    #[inline]
    pub fn share(&mut self, route: &Route) -> Route {
        self.entries[route.index].users += 1;
        Route { ..*route }
    }

    #[inline]
    pub fn release(&mut self, Route { index, .. }: Route) {
        self.entries[index].users -= 1;
        if self.entries[index].users == 0 {
            self.idle.push_back(index);
        }
    }

    fn remove<T>(&mut self, domain: &mut Domain, endpoint: &mut Endpoint<T>, index: usize) {
        let entry = self.entries.remove(index);
        self.by_name.remove(&entry.peer.name);
        endpoint.remove(domain, entry.address);
    }
}
