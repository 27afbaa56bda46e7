//! Addresses and keys that are damaged behind a correct checksum, so that every parser sees them.
//!
//! They can name any socket or process, so run these in network and PID namespaces of their own.

use crate::input::Input;
use polyrail::{Address, Atomic, AtomicOp, Config, Context, Memory, Permissions, Worker};
use std::time::{Duration, Instant};

const PREFIX: usize = 8;
const CHECKSUM: usize = 4;

struct Fixture {
    context: Context,
    peer: Worker,
    regions: [Memory; 2],
}

thread_local! {
    static FIXTURE: Fixture = {
        let mut config = Config::defaults();
        config.set("devices", "lo").unwrap();
        config.set("log", "error").unwrap();
        let context = Context::with_config(config).unwrap();
        Fixture {
            peer: Worker::new(&context).unwrap(),
            regions: [
                context.allocate(4096, Permissions::READ_WRITE).unwrap(),
                context.register(vec![0; 4096], Permissions::READ_WRITE).unwrap(),
            ],
            context,
        }
    };
}

/// Changes the contents of an address or key, and mends its length and checksum.
pub fn reseal(genuine: &[u8], change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut contents = genuine[PREFIX..genuine.len() - CHECKSUM].to_vec();
    change(&mut contents);
    let length = (PREFIX + contents.len() + CHECKSUM) as u16;
    let (length, complement) = (length.to_le_bytes(), (!length).to_le_bytes());
    let mut bytes = [&genuine[..4], &length, &complement, &contents].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn forge(genuine: &[u8], mut input: Input) -> Vec<u8> {
    match input.below(8) {
        0 => input.0.to_vec(),
        1 => reseal(genuine, |contents| *contents = input.0.to_vec()),
        _ => reseal(genuine, |contents| {
            while !input.is_spent() {
                input.damage(contents);
            }
        }),
    }
}

/// Reads an address and chooses lanes to it. Says whether that got as far as an endpoint.
pub fn address(bytes: &[u8]) -> bool {
    FIXTURE.with(|fixture| {
        let forged = forge(fixture.peer.address().as_bytes(), Input(bytes));
        let Ok(address) = Address::from_bytes(&forged) else {
            return false;
        };
        let stated = Address::length_from_prefix(forged.first_chunk().unwrap());
        assert_eq!(stated, Ok(address.as_bytes().len()));
        let shorter = address.network_only();
        assert_eq!(Address::from_bytes(shorter.as_bytes()), Ok(shorter));
        // Nothing is sent, so nothing is dialled.
        let worker = Worker::new(&fixture.context).unwrap();
        let endpoint = worker.connect(&address);
        endpoint.is_ok_and(|endpoint| !endpoint.lanes().unwrap().lanes.is_empty())
    })
}

/// Reads a key and uses it at both ends of what it claims. Says whether an access succeeded.
pub fn key(bytes: &[u8]) -> bool {
    FIXTURE.with(|Fixture { peer, regions, .. }| {
        let mut input = Input(bytes);
        let forged = forge(&regions[input.below(2)].packed_key(), input);
        let Ok(key) = peer.remote_key(&forged) else {
            return false;
        };
        let endpoint = peer.connect(peer.address()).unwrap();
        let mut succeeded = false;
        for offset in [0, key.len().wrapping_sub(8), key.len()] {
            let mut put = endpoint.put(&key, offset, vec![1; 8]);
            let mut get = endpoint.get(&key, offset, vec![0; 8]);
            let mut add = endpoint.fetch_atomic(&key, offset, Atomic::u64(AtomicOp::Add, 1));
            let mut flush = endpoint.flush();
            let start = Instant::now();
            while !(put.is_done() && get.is_done() && add.is_done() && flush.is_done()) {
                peer.progress();
                assert!(start.elapsed() < Duration::from_secs(60), "a request hangs");
            }
            succeeded |= get.wait().is_ok();
        }
        succeeded
    })
}
