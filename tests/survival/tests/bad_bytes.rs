//! Damaged addresses, keys and frames.

use polyrail::{Address, Config, Context, ErrorKind, Permissions, Worker};
use polyrail_survival::Tally;

/// Each flip of one bit, and each cut.
fn damaged(genuine: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let flips = (0..genuine.len() * 8).map(|bit| {
        let mut bytes = genuine.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    let cuts = (0..genuine.len()).map(|length| genuine[..length].to_vec());
    flips.chain(cuts)
}

#[test]
fn a_damaged_address_or_key_is_always_an_error() {
    let mut config = Config::defaults();
    config.set("devices", "lo").unwrap();
    let context = Context::with_config(config).unwrap();
    let worker = Worker::new(&context).unwrap();
    for bytes in damaged(worker.address().as_bytes()) {
        assert_eq!(
            Address::from_bytes(&bytes).unwrap_err().kind(),
            ErrorKind::Malformed
        );
    }
    let region = context.allocate(4096, Permissions::READ_WRITE).unwrap();
    for bytes in damaged(&region.packed_key()) {
        assert_eq!(
            worker.remote_key(&bytes).unwrap_err().kind(),
            ErrorKind::Malformed
        );
    }
}

fn run_seeded(body: fn(&[u8]) -> Tally) {
    let mut total = Tally::default();
    for mut rng in (0..300).map(fastrand::Rng::with_seed) {
        let tally = body(&Vec::from_iter((0..400).map(|_| rng.u8(..))));
        total.succeeded += tally.succeeded;
        total.failed += tally.failed;
    }
    assert!(total.succeeded > 100 && total.failed > 100, "{total:?}");
}

#[test]
fn every_request_ends_whatever_becomes_of_the_handshake() {
    run_seeded(polyrail_survival::handshake);
}

#[test]
fn every_request_ends_whatever_becomes_of_the_frames() {
    run_seeded(polyrail_survival::frames);
}
