//! Bringing up a pair of RC queue pairs, and another whenever that one gives up.
//!
//! Each end sends its [`Card`] by datagram. With both cards it readies its queue pair and says
//! `READY`, and with the peer's `READY` it sends. The rounds of a session are counted, so either end
//! may start the next, or both at once. The datagrams also decide whether the peer lives: its helper
//! thread answers them whatever its program does.

use crate::datagram::{CLOSED, Heard, Hub, Name};
use crate::port::{Address, Port};
use crate::reliable::{Card, Engine, LinkId, Notice, Owner};
use polyrail_plugin_api::{ConnectionId, Error, Events, LogLevel, Result, Sent, log};
use rustc_hash::FxHashMap;

const CARD: u8 = b'c';
const READY: u8 = b'!';
/// The sender does not know the session, or has given it up.
const UNKNOWN: u8 = b'?';
/// How often a round goes on by a new datagram link, when the peer has closed the last as part of
/// an earlier round.
const REOPENINGS: u32 = 2;

pub struct Parts<'a> {
    pub engine: &'a mut Engine,
    pub hub: &'a Hub,
    pub port: &'a Port,
}

struct Session {
    /// The peer's hub.
    peer: Address,
    round: u32,
}

struct Round {
    /// The datagram link that this end sends on.
    channel: Name,
    own: Option<Card>,
    theirs: Option<Card>,
    is_joined: bool,
    /// How many of its card and its `READY` this end has sent.
    sent: u8,
    reopenings: u32,
}

impl Round {
    fn on(channel: Name) -> Self {
        Self {
            channel,
            own: None,
            theirs: None,
            is_joined: false,
            sent: 0,
            reopenings: 0,
        }
    }
}

/// By tag, which is this end's name for the datagram link that began the session.
#[derive(Default)]
pub struct Sessions {
    all: FxHashMap<u64, Session>,
    rounds: FxHashMap<u64, Round>,
    mended: u64,
    is_closing: bool,
}

fn header(kind: u8, tag: u64, round: u32) -> Vec<u8> {
    [&[kind][..], &(tag ^ 1).to_le_bytes(), &round.to_le_bytes()].concat()
}

fn parse(header: &[u8]) -> Option<(u8, u64, u32)> {
    let (&kind, rest) = header.split_first()?;
    let (&tag, round) = rest.split_first_chunk()?;
    Some((
        kind,
        u64::from_le_bytes(tag),
        u32::from_le_bytes(round.try_into().ok()?),
    ))
}

impl Sessions {
    pub fn is_busy(&self) -> bool {
        !self.rounds.is_empty()
    }

    pub fn mended(&self) -> u64 {
        self.mended
    }

    pub fn refuse_newcomers(&mut self) {
        self.is_closing = true;
    }

    /// The host's connections that wait for a queue pair in place of one that gave up.
    pub fn mending(&self, engine: &Engine) -> impl Iterator<Item = ConnectionId> {
        let tags = self.rounds.keys().filter(|tag| self.all[*tag].round > 0);
        let links = tags.filter_map(|&tag| engine.find(tag));
        links.filter_map(|link| match engine.owner(link) {
            Owner::Host(connection) if !engine.is_up(link) => Some(connection),
            _ => None,
        })
    }

    pub fn dial(&mut self, parts: &mut Parts, id: ConnectionId, peer: Address) -> Result<LinkId> {
        let name = parts.hub.open(&peer.to_bytes())?;
        (self.begin(parts, name, peer, Owner::Host(id))).inspect_err(|_| parts.hub.close(name))
    }

    fn begin(
        &mut self,
        parts: &mut Parts,
        tag: Name,
        peer: Address,
        owner: Owner,
    ) -> Result<LinkId> {
        let pair = parts.engine.new_pair()?;
        let own = Some(Card::new(parts.port, &pair, &parts.engine.beacon)?);
        self.all.insert(tag, Session { peer, round: 0 });
        self.rounds.insert(
            tag,
            Round {
                own,
                ..Round::on(tag)
            },
        );
        Ok(parts.engine.add(pair, Some(tag), owner))
    }

    pub fn hear(&mut self, parts: &mut Parts, name: Name, heard: Heard, events: &mut Events<'_>) {
        let (header, body) = match heard {
            Ok(message) => message,
            Err(reason) => return self.on_lost(parts, name, &reason),
        };
        let Some((kind, tag, round)) = parse(&header) else {
            return parts.hub.close(name);
        };
        let is_newcomer = (kind, tag, round) == (CARD, name, 0) && !self.all.contains_key(&tag);
        if let Some(peer) = parts
            .hub
            .peer(name)
            .filter(|_| is_newcomer && !self.is_closing)
            && let Err(error) = self.begin(parts, tag, peer, Owner::Unannounced)
        {
            log(
                LogLevel::WARN,
                format_args!("ib cannot accept a connection: {error}"),
            );
        }
        let Some(link) = parts.engine.find(tag) else {
            if kind == CARD {
                let _ = parts
                    .hub
                    .send(name, &self::header(UNKNOWN, tag, round), 0, |_| {});
                parts.hub.close(name);
            }
            return;
        };
        let is_current = self.all.get(&tag).is_some_and(|it| it.round == round);
        let result = match kind {
            CARD => Card::parse(&body).and_then(|card| {
                self.on_card(parts, (tag, link), (name, round), card, events);
                self.join(parts, tag, link, events)
            }),
            READY if is_current && self.rounds.get(&tag).is_some_and(|it| it.is_joined) => {
                parts.engine.establish(link, events);
                Ok(())
            }
            UNKNOWN => Err(Error::unreachable("the peer has given the connection up")),
            _ => Ok(()),
        };
        result.unwrap_or_else(|error| parts.engine.fail(link, error));
    }

    fn on_card(
        &mut self,
        parts: &mut Parts,
        (tag, link): (u64, LinkId),
        (name, number): (Name, u32),
        card: Card,
        events: &mut Events<'_>,
    ) {
        let Some(session) = self.all.get(&tag) else {
            return;
        };
        let round = self.rounds.get_mut(&tag);
        if number == session.round {
            round
                .into_iter()
                .for_each(|it| it.theirs = it.theirs.or(Some(card)));
        } else if number == session.round.wrapping_add(1) {
            // The peer was up, whether or not its `READY` has come.
            if round.is_some_and(|it| it.is_joined) {
                parts.engine.establish(link, events);
            }
            (parts.engine).interrupt(link, Error::unreachable("the peer's queue pair failed"));
            self.next_round(parts, tag, name).theirs = Some(card);
        }
    }

    fn next_round(&mut self, parts: &Parts, tag: u64, channel: Name) -> &mut Round {
        (self.all.entry(tag)).and_modify(|it| it.round = it.round.wrapping_add(1));
        self.mended += 1;
        if let Some(last) = self.rounds.remove(&tag).filter(|it| it.channel != channel) {
            parts.hub.close(last.channel);
        }
        self.rounds.entry(tag).or_insert(Round::on(channel))
    }

    /// Readies the queue pair, once there are both cards.
    fn join(
        &mut self,
        parts: &mut Parts,
        tag: u64,
        link: LinkId,
        events: &mut Events<'_>,
    ) -> Result<()> {
        if let Some(round) = self.rounds.get_mut(&tag).filter(|it| !it.is_joined)
            && let (Some(own), Some(theirs)) = (&round.own, &round.theirs)
            && let Some(pair) = parts.engine.joining(link)
        {
            own.join(parts.port, pair, theirs)?;
            parts.engine.meet(link, own, theirs, events)?;
            round.is_joined = true;
        }
        Ok(())
    }

    fn on_lost(&mut self, parts: &mut Parts, name: Name, reason: &str) {
        let Some((&tag, round)) = self.rounds.iter_mut().find(|it| it.1.channel == name) else {
            return;
        };
        let (session, link) = (&self.all[&tag], parts.engine.find(tag));
        let link = link.filter(|&link| !parts.engine.is_up(link));
        if link.is_some()
            && reason == CLOSED
            && session.round > 0
            && round.reopenings < REOPENINGS
            && let Ok(channel) = parts.hub.open(&session.peer.to_bytes())
        {
            (round.channel, round.sent, round.reopenings) = (channel, 0, round.reopenings + 1);
            return;
        }
        self.rounds.remove(&tag);
        if let Some(link) = link {
            parts.engine.fail(link, Error::unreachable(reason));
        }
    }

    pub fn note(&mut self, parts: &mut Parts, tag: u64, notice: Notice, events: &mut Events<'_>) {
        match (notice, parts.engine.find(tag)) {
            (Notice::NeedsPair, Some(link)) => {
                let renewed = self.renew(parts, tag, link);
                let joined = renewed.and_then(|()| self.join(parts, tag, link, events));
                joined.unwrap_or_else(|error| parts.engine.fail(link, error));
            }
            (Notice::Ended(_), _) => {
                self.all.remove(&tag);
                if let Some(round) = self.rounds.remove(&tag) {
                    let _ = parts
                        .hub
                        .send(round.channel, &header(UNKNOWN, tag, 0), 0, |_| {});
                    parts.hub.abandon(round.channel);
                }
            }
            _ => {}
        }
    }

    fn renew(&mut self, parts: &mut Parts, tag: u64, link: LinkId) -> Result<()> {
        // The peer may have begun the round.
        if self.rounds.get(&tag).is_none_or(|it| it.own.is_some()) {
            let channel = parts.hub.open(&self.all[&tag].peer.to_bytes())?;
            self.next_round(parts, tag, channel);
        }
        let pair = parts.engine.new_pair()?;
        let mut own = Card::new(parts.port, &pair, &parts.engine.beacon)?;
        own.past = parts.engine.past(link);
        parts.engine.attach(link, pair);
        self.rounds.entry(tag).and_modify(|it| it.own = Some(own));
        Ok(())
    }

    /// Sends what each round has ready, and ends those that are over. Says whether anything left.
    pub fn send(&mut self, parts: &mut Parts) -> bool {
        let mut moved = false;
        self.rounds.retain(|&tag, round| {
            let (number, link) = (self.all[&tag].round, parts.engine.find(tag));
            while let Some((kind, body)) = match round.sent {
                0 => round.own.map(|card| (CARD, card.to_bytes())),
                1 => round.is_joined.then_some((READY, Vec::new())),
                _ => None,
            } {
                let fill = |room: &mut [u8]| room.copy_from_slice(&body);
                let sent =
                    parts
                        .hub
                        .send(round.channel, &header(kind, tag, number), body.len(), fill);
                if sent != Ok(Sent::Taken) {
                    break;
                }
                (round.sent, moved) = (round.sent + 1, true);
                // A datagram link takes a message only once the peer's helper has answered.
                if let Some(link) = link.filter(|&it| number == 0 && !parts.engine.is_up(it)) {
                    parts.engine.note_answer(link);
                }
            }
            let is_over = round.sent == 2 && link.is_some_and(|it| parts.engine.is_up(it));
            if is_over {
                parts.hub.close(round.channel);
            }
            !is_over
        });
        moved
    }
}
