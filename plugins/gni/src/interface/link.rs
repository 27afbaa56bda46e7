//! One end of a connection, from the first probe to the last goodbye.

use crate::ugni::Endpoint;
use crate::wire::{Address, Mailbox};
use polyrail_plugin_api::optional::Position;
use polyrail_plugin_api::{ConnectionId, Error};
use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// A datagram to a dead peer would wait for ever, so its beacon is read first.
    Probing,
    /// Waiting for its turn to post a datagram.
    Proven,
    Dialling,
    Open,
    /// All its writes have landed, and the goodbye is next.
    Leaving,
    /// The mailbox is free again after the peer's goodbye.
    Left,
}

pub struct Link {
    pub stage: Stage,
    pub endpoint: Endpoint,
    pub peer: Address,
    /// The peer's mailbox, once open.
    pub remote: Mailbox,
    /// `None` once the host has disconnected or refused it.
    pub owner: Option<ConnectionId>,
    /// The first thing that went wrong.
    pub failure: Option<Error>,
    pub reported_lost: bool,
    /// The slots of the sends that are not complete, oldest first.
    pub sends: VecDeque<u16>,
    /// A send has failed, so no later one can be read.
    pub has_gap: bool,
    /// In messages. A send completes once it and all before it are in the peer's mailbox.
    pub position: Position,
    pub in_flight: u32,
    /// Whether the peer has shown life since the last round of probes.
    pub heard: bool,
    pub needs_probe: bool,
    queued: bool,
}

impl Link {
    pub fn new(stage: Stage, endpoint: Endpoint, peer: Address) -> Self {
        Self {
            stage,
            endpoint,
            peer,
            remote: Mailbox::default(),
            owner: None,
            failure: None,
            reported_lost: false,
            sends: VecDeque::with_capacity(peer.credits.into()),
            has_gap: false,
            position: Position::default(),
            in_flight: 0,
            heard: true,
            needs_probe: stage == Stage::Probing,
            queued: false,
        }
    }
}

/// The links, by the number of their mailbox, and those that need tending.
#[derive(Default)]
pub struct Links {
    all: Vec<Option<Link>>,
    queue: VecDeque<u32>,
}

impl Links {
    pub fn insert(&mut self, number: u32, link: Link) {
        if self.all.len() <= number as usize {
            self.all.resize_with(number as usize + 1, || None);
        }
        self.all[number as usize] = Some(link);
        self.wake(number);
    }

    pub fn remove(&mut self, number: u32) -> Option<Link> {
        self.all[number as usize].take()
    }

    #[inline]
    pub fn get(&mut self, number: u32) -> Option<&mut Link> {
        self.all.get_mut(number as usize)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        self.all.iter().flatten()
    }

    /// Queues a link to be tended. The number may come from a peer.
    #[inline]
    pub fn wake(&mut self, number: u32) {
        if self
            .get(number)
            .is_some_and(|link| !std::mem::replace(&mut link.queued, true))
        {
            self.queue.push_back(number);
        }
    }

    /// Wakes each link for which `wanted` says so.
    pub fn wake_each(&mut self, mut wanted: impl FnMut(&mut Link) -> bool) {
        for number in 0..self.all.len() as u32 {
            if self.get(number).is_some_and(&mut wanted) {
                self.wake(number);
            }
        }
    }

    #[inline]
    pub fn awake(&self) -> usize {
        self.queue.len()
    }

    /// Takes the next number off the queue, and gives it unless its link is gone.
    #[inline]
    pub fn next_awake(&mut self) -> Option<u32> {
        let number = self.queue.pop_front()?;
        self.get(number)?.queued = false;
        Some(number)
    }

    /// Breaks a link, and gives the error back.
    #[cold]
    pub fn fail(&mut self, number: u32, error: Error) -> Error {
        self[number].failure.get_or_insert_with(|| error.clone());
        self.wake(number);
        error
    }
}

impl Index<u32> for Links {
    type Output = Link;

    #[inline]
    fn index(&self, number: u32) -> &Link {
        self.all[number as usize].as_ref().expect("the link exists")
    }
}

impl IndexMut<u32> for Links {
    #[inline]
    fn index_mut(&mut self, number: u32) -> &mut Link {
        self.get(number).expect("the link exists")
    }
}
