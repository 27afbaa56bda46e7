//! Descriptors follow live connections, not history or the number of regions.

use crate::{alone, context, limit};
use polyrail::{Permissions, Worker};
use rustix::process::Resource;

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn mappings() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.matches("polyrail-region").count()
}

#[test]
fn regions_and_their_keys_share_one_descriptor_and_stay_direct() {
    alone(|| {
        limit(Resource::Nofile, 1024);
        let (owner, peer) = (context(&[]), Worker::new(&context(&[])).unwrap());
        let before = open_descriptors();
        for (count, length, most_mappings) in [(20_000, 100, 4000), (1100, 300_000, 4400)] {
            let regions = Vec::from_iter((0..count).map(|_| {
                let memory = owner.allocate(length, Permissions::READ_WRITE).unwrap();
                (peer.remote_key(&memory.packed_key()).unwrap(), memory)
            }));
            assert_eq!(open_descriptors(), before + 1);
            assert!(mappings() <= most_mappings);
            for (number, (key, _)) in (1..).zip(&regions) {
                // SAFETY: the key maps the memory, which is page-aligned and has no other user.
                unsafe { key.direct_pointer().unwrap().cast::<u64>().write(number) };
            }
            for (number, (_, memory)) in (1..).zip(&regions) {
                assert_eq!(memory.load(0), Ok(number));
            }
        }
        assert_eq!((open_descriptors(), mappings()), (before, 0));
    });
}
