use std::time::Duration;

use polyrail_config::AllowList;

use super::*;

fn set(key: &str, value: &str) -> Result<Config, ConfigError> {
    let mut config = Config::defaults();
    config.set(key, value).map(|()| config)
}

#[test]
fn sizes_take_any_usual_spelling() {
    let key = "rendezvous.threshold";
    for (text, bytes) in [
        ("65536", Some(65536)),
        ("64k", Some(65536)),
        (" 64 KiB ", Some(65536)),
        ("64KB", Some(65536)),
        ("1.5m", Some(3 << 19)),
        ("5 G", Some(5 << 30)),
        ("0", Some(0)),
        ("INF", Some(u64::MAX)),
        ("Auto", None),
    ] {
        let config = set(key, text).unwrap();
        assert_eq!(config.size(key), bytes, "{text}");
        assert_eq!(set(key, &shown(&config, key)).unwrap().size(key), bytes);
    }
    for text in [
        "",
        "k",
        "-1",
        "1,5k",
        "1.000",
        "0.5",
        "64 kbit",
        "99999999999T",
        "1.2.3k",
    ] {
        assert_says(set(key, text).unwrap_err(), &["expected a size"]);
    }
}

#[test]
fn durations_default_to_seconds() {
    let key = "connect.timeout";
    for (text, micros) in [
        ("2", 2_000_000),
        ("0.25 S", 250_000),
        ("3ms", 3000),
        ("2m", 120_000_000),
    ] {
        assert_eq!(
            set(key, text).unwrap().duration(key),
            Duration::from_micros(micros)
        );
    }
}

#[test]
fn a_count_starts_at_one() {
    assert_says(set("rails.max", "0").unwrap_err(), &["from 1"]);
}

#[test]
fn allow_lists_follow_ucx() {
    let names = ["eth0", "eth1", "IB0", "lo"];
    for (text, expected) in [
        ("all", "eth0 eth1 IB0 lo"),
        ("none", ""),
        ("^ALL", ""),
        ("lo , ib0", "IB0 lo"),
        ("ETH*", "eth0 eth1"),
        ("^ eth[0], lo", "eth1 IB0"),
        ("^eth?,^lo", "IB0"),
    ] {
        let list: AllowList = text.parse().unwrap();
        let allowed: Vec<_> = names.into_iter().filter(|name| list.allows(name)).collect();
        assert_eq!(allowed.join(" "), expected, "{text}");
    }
    assert!("eth[".parse::<AllowList>().is_err());
}

#[test]
fn an_item_that_matches_nothing_is_reported_after_a_caret_too() {
    for text in ["shm,tpc", "^tpc,s*"] {
        let list: AllowList = text.parse().unwrap();
        let report = list.unmatched("module", &["shm", "rc", "tcp"]);
        assert_eq!(report, ["\"tpc\" matches no module; did you mean \"tcp\"?"]);
    }
}

#[test]
fn a_misspelt_keyword_is_corrected_too() {
    let list: AllowList = "all.".parse().unwrap();
    assert_says(
        list.unmatched("module", &["shm"]).concat(),
        &["did you mean \"all\"?"],
    );
}
