//! The settings in force, in UCX's names and syntax.

use std::collections::BTreeMap;

use super::{EMPTY_LIST, is_real, ucx_counterparts};
use crate::{Config, Origin, Value};

/// A UCX setting as `ucp_config_print` shows it.
#[derive(Clone, Debug)]
pub struct UcxValue {
    /// In UCX's syntax.
    pub text: String,
    /// What its counterpart does, if it has one.
    pub help: Option<String>,
    /// Whether nobody set it.
    pub is_default: bool,
}

fn in_ucx_syntax(value: &Value) -> String {
    match value {
        Value::Bool(on) => if *on { "y" } else { "n" }.to_owned(),
        Value::Size(_) => value.to_string().replace(' ', "").replace("iB", ""),
        _ => value.to_string().replace(' ', ""),
    }
}

impl Config {
    /// By name without `UCX_`: each UCX setting that was given, as it was given, and each other that
    /// can state its counterpart's value.
    #[doc(hidden)]
    pub fn ucx_values(&self) -> BTreeMap<String, UcxValue> {
        let mut values = BTreeMap::new();
        let mut helps = BTreeMap::new();
        for (name, key) in ucx_counterparts() {
            let Some(entry) = self.entry(key).filter(|_| !helps.contains_key(&name)) else {
                continue;
            };
            let (text, help) = (in_ucx_syntax(&entry.value), entry.setting.help.to_string());
            helps.insert(name.clone(), help.clone());
            // A line is true only if reading it back gives the same value.
            let mut reread = Config::defaults();
            let same = |it: &crate::Entry| in_ucx_syntax(&it.value) == text;
            if reread.set_ucx(&name, &text).is_ok() && reread.entry(key).is_some_and(same) {
                let value = UcxValue {
                    text,
                    help: Some(help),
                    is_default: entry.origin == Origin::Default,
                };
                values.insert(name, value);
            }
        }
        for (name, (text, _)) in self.ucx.iter().filter(|(name, _)| is_real(name)) {
            let text = if text == EMPTY_LIST { "" } else { text };
            let value = UcxValue {
                text: text.replace(['\n', '\r'], " "),
                help: helps.get(name).cloned(),
                is_default: false,
            };
            values.insert(name.clone(), value);
        }
        values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_printed_can_be_read_again() {
        let mut config = Config::defaults();
        config.set("rendezvous.threshold", "64 KiB").unwrap();
        config.set_ucx("SEG_SIZE", "2M").unwrap();
        config.set_ucx("NET_DEVICES", "").unwrap();
        assert!(!config.list("devices").allows("lo"));
        let (values, mut again) = (config.ucx_values(), Config::defaults());
        let expected = [
            ("TLS", "all"),
            ("RNDV_THRESH", "64K"),
            ("SEG_SIZE", "2M"),
            ("NET_DEVICES", ""),
        ];
        for (name, text) in expected {
            assert_eq!(values[name].text, text);
        }
        for (name, value) in values {
            again.set_ucx(&name, &value.text).unwrap();
        }
        for entry in config.entries() {
            let key = &entry.setting.name;
            assert_eq!(
                again.entry(key).unwrap().value.to_string(),
                entry.value.to_string(),
                "{key}"
            );
        }
    }

    #[test]
    fn a_value_must_fit_its_type() {
        for (name, good, bad) in [
            ("SEG_SIZE", "2M", "invalid-size"),
            ("MAX_RMA_RAILS", "2", "two"),
            ("ADDRESS_VERSION", "V2", "v3"),
            ("MEMTYPE_CACHE", "try", "sometimes"),
            ("KEEPALIVE_INTERVAL", "20s", "soon"),
            ("IB_PKEY", "0x7fff", "0xg"),
            ("TCP_PORT_RANGE", "3000-3010", "low-high"),
            ("BCOPY_BW", "5800MBs", ""),
        ] {
            let mut config = Config::defaults();
            config.set_ucx(name, good).unwrap();
            let error = config.set_ucx(name, bad).unwrap_err().to_string();
            assert!(error.contains(name), "{error}");
            assert_eq!(config.ucx_values()[name].text, good);
        }
    }
}
