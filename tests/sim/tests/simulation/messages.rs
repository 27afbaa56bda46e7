//! The model of tagged and active messages: each arrives once, whole and in order.

use super::world::{BYTES, End, Pair, Pending, What, World};
use polyrail::raw::{Completion, MessageId};
use polyrail::{ActiveOptions, ErrorKind};
use std::collections::BTreeMap;

/// A tag is its sender, a group and the letter's number, which no receive looks at.
const SENDER: u64 = 0xff << 40;
const GROUP: u64 = 0xff << 32;
const GROUPS: u64 = 3;
const ACTIVE_ID: u32 = 7;
const LONGEST: usize = 700_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    Plain,
    Synchronous,
    Active { options: ActiveOptions, reply: bool },
}

#[derive(Debug)]
struct Letter {
    end: usize,
    pair: Pair,
    tag: u64,
    length: usize,
    style: Style,
    succeeded: bool,
    /// A flush or a close has said that the receiver's side has it.
    confirmed: bool,
    /// How often each slot of the receiver's memory had been used before it.
    uses: Vec<usize>,
    /// Its sender called it back.
    withdrawn: bool,
    /// Its receiver has it, or has had it.
    taken: bool,
    /// Its receiver let it go unread.
    released: bool,
    receipt: Option<usize>,
}

/// A receive, or a probe that removed its message.
#[derive(Debug)]
struct Receipt {
    node: usize,
    tag: u64,
    mask: u64,
}

impl Receipt {
    fn fits(&self, letter: &Letter) -> bool {
        let tagged = !matches!(letter.style, Style::Active { .. });
        tagged && letter.pair.1 == self.node && (letter.tag ^ self.tag) & self.mask == 0
    }
}

#[derive(Default)]
pub struct Post {
    letters: Vec<Letter>,
    receipts: Vec<Receipt>,
    /// The receipts that may have given their letters back, each with the number of receipts by then.
    undone: BTreeMap<usize, usize>,
    /// The letters that programs hold.
    held: BTreeMap<usize, MessageId>,
}

fn content(letter: usize, length: usize) -> &'static [u8] {
    &BYTES[letter * 101..][..length]
}

impl World {
    pub fn accept_active(&mut self, node: usize) {
        let engine = &mut self.nodes[node].engine;
        engine.accept_active(ACTIVE_ID, 16).unwrap();
    }

    pub fn send_something(&mut self, pair: Pair) {
        let usable = |end: &End| end.pair == pair && end.open;
        let ends = (0..self.ends.len()).filter(|&end| usable(&self.ends[end]));
        let Some(end) = self.rng.choice(Vec::from_iter(ends)) else {
            return;
        };
        let plain = ActiveOptions::default();
        let options = [plain, plain.eager(), plain.rendezvous()][self.rng.usize(..3)];
        let reply = end == self.first_end(pair) && self.rng.bool();
        let style = match self.rng.u8(..10) {
            0 => Style::Synchronous,
            1..4 => Style::Active { options, reply },
            _ => Style::Plain,
        };
        let length = self.length(LONGEST);
        self.send(end, style, length);
    }

    pub fn send(&mut self, end: usize, style: Style, length: usize) -> u64 {
        let (End { pair, id, .. }, number) = (self.ends[end], self.post.letters.len());
        let tag = (pair.0 as u64) << 40 | self.rng.u64(1..=GROUPS) << 32 | number as u64;
        let letter = Letter {
            end,
            pair,
            tag,
            length,
            style,
            succeeded: false,
            confirmed: false,
            uses: self.uses_of(pair),
            withdrawn: false,
            taken: false,
            released: false,
            receipt: None,
        };
        self.note(|_| format!("letter {number} is {style:?} for {pair:?} by endpoint {end}"));
        self.post.letters.push(letter);
        let header = [&number.to_le_bytes(), content(number, self.length(2000))].concat();
        let (what, bytes) = (What::Send(number), content(number, length).to_vec());
        self.start(pair.0, what, bytes, |engine, buffer, cookie| match style {
            Style::Plain => engine.send(id, tag, buffer, cookie),
            Style::Synchronous => engine.send_sync(id, tag, buffer, cookie),
            Style::Active { options, reply } => {
                let options = if reply { options.with_reply() } else { options };
                engine.send_active(id, ACTIVE_ID, &header, buffer, options, cookie)
            }
        })
    }

    pub fn sent(&mut self, number: usize, op: &Pending, completion: &Completion) {
        let letter = &mut self.post.letters[number];
        let cancelled = (completion.error.iter()).any(|error| error.kind() == ErrorKind::Cancelled);
        letter.succeeded = completion.error.is_none();
        letter.withdrawn = cancelled && op.cancelled && !letter.released;
        let letter = &self.post.letters[number];
        if !(cancelled && (op.cancelled || letter.released || self.is_returning(number))) {
            self.excuse(letter.pair, completion);
        }
        if letter.succeeded && letter.style == Style::Synchronous && !self.is_lossy(letter.pair) {
            let undone = (self.post.undone.keys()).any(|&it| self.post.receipts[it].fits(letter));
            let awaited = undone || self.pending.values().any(
                |op| matches!(op.what, What::Receive(receipt) if self.post.receipts[receipt].fits(letter)),
            );
            assert!(letter.taken || awaited, "{letter:?} ended unmatched");
        }
    }

    /// The letters by an endpoint whose sends have succeeded.
    pub fn sent_by(&self, end: usize) -> Vec<usize> {
        let letters = self.post.letters.iter().enumerate();
        Vec::from_iter(
            letters
                .filter(|(_, it)| it.end == end && it.succeeded)
                .map(|it| it.0),
        )
    }

    /// A flush or a close has ended. It must fail if any of these letters will not arrive.
    pub fn confirmed(&mut self, end: usize, letters: Vec<usize>, completion: &Completion) {
        self.excuse(self.ends[end].pair, completion);
        self.ends[end].warned |= completion.error.is_some();
        for number in letters.into_iter().filter(|_| !self.ends[end].warned) {
            self.post.letters[number].confirmed = true;
        }
    }

    fn must_arrive(&self, letter: &Letter) -> bool {
        (letter.succeeded && !self.is_lossy(letter.pair))
            || (letter.confirmed && !self.is_hopeless(letter.pair))
    }

    /// A receive or a fetch may be cancelled although it has matched.
    pub fn may_give_back(&mut self, cookie: u64) {
        let op = self.pending.get_mut(&cookie).unwrap();
        op.cancelled = true;
        let receipt = match op.what {
            What::Receive(receipt) => Some(receipt),
            What::Fetch(number) => self.post.letters[number].receipt,
            _ => None,
        };
        self.post
            .undone
            .extend(receipt.map(|it| (it, self.post.receipts.len())));
    }

    /// Whether a letter is back among those that match, although its fetch has not ended yet.
    fn is_returning(&self, number: usize) -> bool {
        (self.pending.values())
            .any(|op| op.cancelled && matches!(op.what, What::Fetch(it) if it == number))
    }

    pub fn fetched(&mut self, number: usize, op: &Pending, completion: &Completion) {
        let letter = &mut self.post.letters[number];
        let kind = completion.error.as_ref().map(|error| error.kind());
        match letter.receipt {
            _ if !op.cancelled || kind != Some(ErrorKind::Cancelled) => {
                self.arrived(number, op, completion)
            }
            None => letter.released = true,
            Some(receipt) if self.post.undone.contains_key(&receipt) => {
                (letter.taken, letter.receipt) = (false, None)
            }
            Some(_) => {}
        }
    }

    fn pattern(&mut self, node: usize) -> Receipt {
        Receipt {
            node,
            tag: self.rng.u64(..self.nodes.len() as u64) << 40 | self.rng.u64(1..=GROUPS) << 32,
            mask: [0, SENDER, GROUP, SENDER | GROUP][self.rng.usize(..4)],
        }
    }

    pub fn receive_something(&mut self, node: usize) {
        let receipt = self.pattern(node);
        let room = [10, 3000, 40_000, 40_000, 40_000, LONGEST][self.rng.usize(..6)];
        self.receive(receipt, room);
    }

    pub fn receive_any(&mut self, node: usize, room: usize) -> u64 {
        let (tag, mask) = (0, 0);
        self.receive(Receipt { node, tag, mask }, room)
    }

    fn receive(&mut self, receipt: Receipt, room: usize) -> u64 {
        let Receipt { node, tag, mask } = receipt;
        let what = What::Receive(self.post.receipts.len());
        self.post.receipts.push(receipt);
        self.start(node, what, vec![0; room], |engine, buffer, cookie| {
            engine.receive(tag, mask, buffer, cookie)
        })
    }

    pub fn received(&mut self, receipt: usize, op: &Pending, completion: &Completion) {
        let kind = completion.error.as_ref().map(|error| error.kind());
        // No tag is 0, so only a receive that never matched has no outcome.
        if completion.outcome == Default::default() && kind.is_some() {
            let cancelled = op.cancelled && kind == Some(ErrorKind::Cancelled);
            assert!(cancelled || !self.is_undisturbed(op.node), "{completion:?}");
            let passed_over = self.post.letters.iter().find(|letter| {
                letter.receipt > Some(receipt) && self.post.receipts[receipt].fits(letter)
            });
            let is_strict = cancelled && !self.post.undone.contains_key(&receipt);
            assert!(!is_strict || passed_over.is_none(), "{passed_over:?}");
            return;
        }
        let number = self.matched(receipt, completion.outcome.value);
        self.arrived(number, op, completion);
    }

    fn matched(&mut self, receipt: usize, tag: u64) -> usize {
        let number = tag as u32 as usize;
        let letter = &self.post.letters[number];
        assert!(letter.tag == tag && self.post.receipts[receipt].fits(letter));
        assert!(
            !letter.taken || self.is_returning(number),
            "{letter:?} arrived twice"
        );
        self.assert_in_place(letter.pair, &letter.uses, "a message overtook a put");
        let letter = &mut self.post.letters[number];
        (letter.taken, letter.receipt) = (true, Some(receipt));
        number
    }

    pub fn arrived(&mut self, number: usize, op: &Pending, completion: &Completion) {
        let letter = &self.post.letters[number];
        let kind = completion.error.as_ref().map(|error| error.kind());
        if !matches!(kind, None | Some(ErrorKind::Truncated)) {
            let lost = self.must_arrive(letter);
            assert!(!lost, "{letter:?} was sent, but got {completion:?}");
            return self.excuse(letter.pair, completion);
        }
        assert_eq!(completion.outcome.length, letter.length);
        assert_eq!(kind.is_some(), letter.length > op.bytes.len());
        let length = letter.length.min(op.bytes.len());
        let whole = op.bytes[..length] == *content(number, length);
        assert!(whole, "{letter:?} arrived damaged");
    }

    pub fn probe(&mut self, node: usize) {
        let (receipt, remove) = (self.pattern(node), self.rng.bool());
        let engine = &mut self.nodes[node].engine;
        let Some(found) = engine.probe(receipt.tag, receipt.mask, remove) else {
            return;
        };
        let letter = &self.post.letters[found.tag as u32 as usize];
        assert!(receipt.fits(letter) && letter.length == found.length);
        assert!(!letter.taken || self.is_returning(found.tag as u32 as usize));
        if remove {
            self.post.receipts.push(receipt);
            let number = self.matched(self.post.receipts.len() - 1, found.tag);
            self.note(|_| format!("{node} holds letter {number} after a probe"));
            self.post.held.insert(number, found.message);
        }
    }

    pub fn active_arrived(&mut self, node: usize, message: MessageId) {
        let held = self.nodes[node].engine.held(message).unwrap();
        let (number, rest) = held.header.split_first_chunk().unwrap();
        let number = usize::from_le_bytes(*number);
        let letter = &mut self.post.letters[number];
        assert!(!letter.taken, "{letter:?} arrived twice");
        letter.taken = true;
        assert_eq!((letter.pair.1, letter.length), (node, held.length));
        assert!(rest == content(number, rest.len()));
        assert!(held.waits || *held.data == *content(number, held.length));
        assert!(held.waits || held.data.as_ptr().addr().is_multiple_of(16));
        let (pair, end, style) = (letter.pair, letter.end, letter.style);
        self.note(|_| format!("{node} holds the active letter {number}"));
        self.assert_in_place(
            pair,
            &self.post.letters[number].uses,
            "a message overtook a put",
        );
        let active = |letter: &&Letter| matches!(letter.style, Style::Active { .. });
        let mut later = self.post.letters[number + 1..].iter().filter(active);
        let overtaken = later.any(|later| later.end == end && later.taken);
        assert!(!overtaken, "letter {number} was overtaken");
        if let Style::Active { reply, .. } = style
            && !self.is_broken(pair)
            && self.ends[self.first_end((node, pair.0))].open
        {
            let back = self.ends[self.first_end((node, pair.0))].id;
            let given = self.nodes[node].engine.reply_endpoint(message);
            assert!(pair.0 == node || given == reply.then_some(back));
        }
        self.post.held.insert(number, message);
    }

    /// Fetches or releases one of the messages that a worker's program holds.
    pub fn take_held(&mut self, node: usize) {
        let mine = |number: &usize| self.post.letters[*number].pair.1 == node;
        let held = Vec::from_iter(self.post.held.keys().copied().filter(mine));
        let Some(number) = self.rng.choice(held) else {
            return;
        };
        let message = self.post.held.remove(&number).unwrap();
        if self.rng.u8(..4) == 0 {
            self.note(|_| format!("{node} releases letter {number}"));
            self.post.letters[number].released = true;
            self.nodes[node].engine.release(message);
            return self.take_events(node);
        }
        let bytes = vec![0; self.post.letters[number].length];
        self.start(
            node,
            What::Fetch(number),
            bytes,
            |engine, buffer, cookie| engine.fetch(message, buffer, cookie),
        );
    }

    /// Takes every message that waits, and says whether there was one.
    pub fn collect_messages(&mut self) -> bool {
        let mut any = false;
        for node in 0..self.nodes.len() {
            while self.nodes[node].alive {
                let mine = |number: &usize| self.post.letters[*number].pair.1 == node;
                if self.post.held.keys().any(mine) {
                    self.take_held(node);
                } else if let Some(found) = self.nodes[node].engine.probe(0, 0, false) {
                    self.receive_any(node, found.length);
                } else {
                    break;
                }
                any = true;
            }
        }
        any
    }

    pub fn check_messages(&self) {
        for (number, letter) in self.post.letters.iter().enumerate() {
            let whole_pair = !self.is_broken(letter.pair);
            let lost = !letter.taken && self.must_arrive(letter);
            assert!(!lost, "{letter:?} never arrived");
            let back_from_the_dead = whole_pair && letter.withdrawn && letter.taken;
            assert!(!back_from_the_dead, "{letter:?} arrived though cancelled");
            let Some(receipt) = letter.receipt else {
                continue;
            };
            let overtaken = self.post.letters[..number].iter().find(|earlier| {
                (earlier.end == letter.end || (whole_pair && earlier.pair == letter.pair))
                    && earlier.receipt > Some(receipt)
                    && self.post.receipts[receipt].fits(earlier)
                    && !self.post.undone.range(..receipt).any(|(&undone, &until)| {
                        receipt < until && self.post.receipts[undone].fits(earlier)
                    })
            });
            assert!(overtaken.is_none(), "{letter:?} overtook {overtaken:?}");
        }
    }
}
