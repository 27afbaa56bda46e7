//! A process runs out of descriptors or memory.

use crate::actor::{Actor, MIB};

#[test]
fn out_of_descriptors_the_limit_is_named_and_open_connections_go_on() {
    for transport in ["shm", "tcp", "tls"] {
        let [poor, old, new, later] = [(); 4].map(|()| Actor::local(transport));
        poor.meets("old", &old);
        poor.does("use-up-descriptors");
        poor.connect("new", &new);
        let error = poor.ask("send new 1 1 8");
        assert!(error.contains("ulimit -n"), "{transport}: {error}");
        poor.sends_to("old", &old);
        old.meets("poor", &poor);
        poor.does("free-descriptors");
        poor.meets("later", &later);
    }
}

#[test]
fn out_of_memory_the_limit_is_named_and_open_connections_go_on() {
    for transport in ["shm", "tcp", "tls"] {
        let [poor, old] = [(); 2].map(|()| Actor::local(transport));
        poor.meets("old", &old);
        poor.does(&format!("limit-memory {}", 64 * MIB));
        let error = poor.ask(&format!("allocate {}", 1024 * MIB));
        assert!(error.contains("ulimit -v"), "{transport}: {error}");
        poor.sends_to("old", &old);

        // Too large to map here, so it is reached by messages.
        let key = old.ask(&format!("allocate {}", 1024 * MIB));
        old.tell("receive 0 3 8");
        poor.does(&format!("send-and-count old {key} 3 8"));
        old.succeeds();
    }
}

#[test]
fn with_no_memory_for_a_connection_the_limit_is_named() {
    let [poor, old, new] = [(); 3].map(|()| Actor::local("shm"));
    poor.meets("old", &old);
    poor.does(&format!("limit-memory {}", MIB / 4));
    poor.connect("new", &new);
    let error = poor.ask("send new 1 1 8");
    assert!(error.contains("ulimit -v"), "{error}");
    old.tell("receive 1 100 8");
    poor.does("send old 1 100 8");
    old.succeeds();
}
