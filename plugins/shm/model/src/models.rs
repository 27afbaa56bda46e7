//! A producer and a consumer that sleep whenever they may, so that loom finds a lost wake-up as a
//! deadlock, and a misplaced access as a race.

use crate::direction::{Direction, INLINE_MAX, LINE, MAX_PAYLOAD};
use crate::ring::{Consumer, Front, Producer, Pushed, SHORT_HEADER};
use crate::watch::{Call, Departure, Notifier, Watcher};
use loom::sync::atomic::AtomicU64;
use loom::thread::{self, Thread};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

const CALL: Call = Call {
    bit: 0,
    asleep: true,
};

fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(2));
    builder.check(model);
}

/// Each word of it looks like the start of a record of the second lap.
fn payload(index: usize, length: usize) -> Vec<u8> {
    (2 << 32 | 1 << 24 | index as u64)
        .to_le_bytes()
        .repeat(length / 8)
}

fn produce(mut producer: Producer, lengths: &[usize], short: bool, consumer: &Thread) {
    for (index, &length) in lengths.iter().enumerate() {
        let payload = payload(index, length);
        let header = [index as u8; SHORT_HEADER];
        if short && producer.push_short(header, &payload) {
            producer.notify().inspect(|_| consumer.unpark());
            continue;
        }
        loop {
            let pushed = producer.push(&header, length, [&payload[..]].into_iter(), |_| false);
            if let Pushed::Done(call) = pushed.unwrap() {
                call.inspect(|_| consumer.unpark());
                break;
            }
            let (returned, mut departure) = (producer.returned(), Departure::default());
            producer.await_room(CALL, &mut departure);
            departure.settle().unwrap();
            producer.refresh().unwrap();
            if producer.returned() == returned {
                thread::park();
            }
            producer.resume();
        }
    }
    // Giving the window's pages back must not race with the last read of them.
    producer.trim().unwrap();
}

fn consume(mut consumer: Consumer, lengths: &[usize], short: bool, producer: &Thread) {
    for (index, &length) in lengths.iter().enumerate() {
        let check = |header: &[u8], bytes: &[u8]| {
            assert_eq!(
                (header, bytes),
                (
                    &[index as u8; SHORT_HEADER][..],
                    &payload(index, length)[..]
                )
            );
        };
        loop {
            match short.then(|| consumer.front_of_any_length()) {
                Some(Front::Short(record)) => {
                    let ((header, bytes), _) = consumer.run_from(record);
                    break check(&header, bytes);
                }
                Some(Front::ReportDue) => {
                    consumer.report().inspect(|_| producer.unpark());
                    continue;
                }
                _ => {}
            }
            if let Some(((), call)) = consumer.pop(check).unwrap() {
                call.inspect(|_| producer.unpark());
                break;
            }
            assert!(!consumer.owes_room());
            let mut departure = Departure::default();
            consumer.await_data(CALL, &mut departure);
            departure.settle().unwrap();
            if consumer.is_empty() {
                thread::park();
            }
            consumer.resume();
        }
    }
    assert!(consumer.is_empty());
}

fn stream(lengths: &'static [usize]) {
    for short in [false, true] {
        explore(move || {
            let (direction, main) = (Direction::new(), thread::current());
            let consumer = Consumer::new(direction.clone(), false);
            let other = thread::spawn(move || consume(consumer, lengths, short, &main));
            produce(
                Producer::new(direction, false),
                lengths,
                short,
                other.thread(),
            );
        });
    }
}

#[test]
fn short_messages_lap_the_ring() {
    stream(&[8, 0, 8, 8, 8]);
}

#[test]
fn payload_left_on_a_word_is_not_a_record() {
    stream(&[INLINE_MAX, INLINE_MAX, INLINE_MAX, 8]);
}

#[test]
fn long_payloads_lap_the_window() {
    stream(&[MAX_PAYLOAD, MAX_PAYLOAD, LINE]);
}

#[test]
fn a_watcher_that_leaves_twice_misses_nothing_whichever_side_has_membarrier() {
    for sides in [[true, true], [true, false], [false, true], [false, false]] {
        explore(move || {
            let shared = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
            let (main, theirs) = (thread::current(), shared.clone());
            thread::spawn(move || {
                let ([word, published], mut notifier) = (&*theirs, Notifier::new(sides[0]));
                for count in 1..=2 {
                    published.store(count, Release);
                    notifier.published(word).inspect(|_| main.unpark());
                }
            });
            let ([word, published], mut watcher) = (&*shared, Watcher::new(sides[1]));
            watcher.note(word, 1000);
            assert_eq!(watcher.has_promised(), sides[1]);
            let mut seen = 0;
            while seen < 2 {
                let mut departure = Departure::default();
                watcher.leave(word, CALL, &mut departure);
                departure.settle().unwrap();
                match published.load(Acquire) {
                    count if count == seen => thread::park(),
                    count => seen = count,
                }
                watcher.resume(word);
            }
        });
    }
}
