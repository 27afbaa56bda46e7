//! A plugin built against the released header carries data for today's workers.

use crate::{compile, scratch};
use polyrail::{Config, Context, Permissions, Request, Worker};
use polyrail_abi_tests::FROZEN_HEADER;
use std::time::{Duration, Instant};

#[track_caller]
fn end<B: Send>(workers: &[Worker; 2], mut request: Request<B>) -> B {
    let start = Instant::now();
    while !request.is_done() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never ended");
        workers.iter().for_each(|worker| _ = worker.progress());
    }
    request
        .wait()
        .map_err(|failed| failed.error)
        .unwrap()
        .buffer
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

#[test]
fn a_plugin_with_none_of_the_later_tables_carries_every_kind_of_data() {
    let folder = scratch();
    compile("examples/plugin-c/cuds.c", FROZEN_HEADER, "cuds", &folder);
    let mut config = Config::defaults();
    (config.set("plugin_path", folder.path().to_str().unwrap())).unwrap();
    config.set("modules", "cuds").unwrap();
    let context = Context::with_config(config).unwrap();
    let transport = &context.modules().resources()[0].transport;
    assert!(!(transport.has_delivery() || transport.has_recall() || transport.has_capabilities()));

    let workers = [(); 2].map(|()| Worker::new(&context).unwrap());
    let [near, far] = &workers;
    let endpoint = near.connect(far.address()).unwrap();
    // One message, fragments, and a rendezvous.
    for length in [8, 70_000, 3 << 20] {
        let receive = far.receive(7, u64::MAX, vec![0; length]);
        end(&workers, endpoint.send(7, pattern(length)));
        assert!(end(&workers, receive) == pattern(length));

        let memory = context.register(vec![0; length], Permissions::READ_WRITE);
        let memory = memory.unwrap();
        let key = near.remote_key(&memory.packed_key()).unwrap();
        end(&workers, endpoint.put(&key, 0, pattern(length)));
        end(&workers, endpoint.flush());
        assert!(end(&workers, endpoint.get(&key, 0, vec![0; length])) == pattern(length));
    }
    assert_eq!(endpoint.lanes().unwrap().lanes[0].transport, "cuds");

    // Without the delivery table, a complete send counts as delivered.
    end(&workers, endpoint.send(8, "last"));
    end(&workers, endpoint.close());
    assert_eq!(end(&workers, far.receive(8, u64::MAX, vec![0; 4])), b"last");
}
