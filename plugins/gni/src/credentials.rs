//! The job's right to use the network, as its launcher left it in the environment.

use polyrail_plugin_api::{Error, Result};

const COOKIES: &str = "PMI_GNI_COOKIE";
const TAGS: &str = "PMI_GNI_PTAG";
const DEVICES: &str = "PMI_GNI_DEV_ID";
const SLURM_COOKIES: &str = "CRAY_COOKIES";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credential {
    pub cookie: u32,
    /// The protection tag. Without one, the driver is asked for the cookie's.
    pub tag: Option<u8>,
    /// The only device that it is good for.
    pub device: Option<u32>,
}

/// Cray's PMI writes lists whose nth items belong together. Slurm writes only cookies.
pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Vec<Credential>> {
    let list = |name, limit| numbers(name, &variable(name).unwrap_or_default(), limit);
    let mut cookies = list(COOKIES, u32::MAX)?;
    let (mut tags, mut devices) = (Vec::new(), Vec::new());
    if cookies.is_empty() {
        cookies = list(SLURM_COOKIES, u32::MAX)?;
    } else {
        (tags, devices) = (list(TAGS, u8::MAX.into())?, list(DEVICES, u32::MAX)?);
    }
    if cookies.is_empty() {
        return Err(Error::unavailable(format!(
            "the job has no network credentials: neither {COOKIES} nor {SLURM_COOKIES} is set; \
             start it with srun, or with aprun after PMI_Init"
        )));
    }
    let credential = |(index, cookie)| Credential {
        cookie,
        tag: tags.get(index).map(|&tag: &u32| tag as u8),
        device: devices.get(index).copied(),
    };
    Ok(cookies.into_iter().enumerate().map(credential).collect())
}

fn numbers(name: &str, text: &str, limit: u32) -> Result<Vec<u32>> {
    let items = text.split([':', ',']).map(str::trim);
    let parse = |item| {
        number(item).filter(|&value| value <= limit).ok_or_else(|| {
            Error::unavailable(format!(
                "{name} holds {item:?}, which is not a number from 0 to {limit}"
            ))
        })
    };
    items.filter(|item| !item.is_empty()).map(parse).collect()
}

fn number(item: &str) -> Option<u32> {
    match item.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        // Open MPI prints a cookie with `%d`, so half of them are negative.
        None if item.starts_with('-') => item.parse().ok().map(i32::cast_unsigned),
        None => item.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cookie, the tag and the device.
    type Parts = (u32, Option<u8>, Option<u32>);

    fn read_from(variables: &[(&str, &str)]) -> Result<Vec<Parts>> {
        let find = |name: &str| Some(variables.iter().find(|it| it.0 == name)?.1.to_owned());
        let parts = |it: Credential| (it.cookie, it.tag, it.device);
        Ok(read(find)?.into_iter().map(parts).collect())
    }

    #[test]
    fn the_lists_of_pmi_are_read_side_by_side_and_win_over_slurms() {
        let found = read_from(&[
            (COOKIES, "-65536:131072:"),
            (TAGS, "200:7:"),
            (DEVICES, "0: 1"),
            (SLURM_COOKIES, "5"),
        ]);
        let expected = [
            (0xffff_0000, Some(200), Some(0)),
            (131072, Some(7), Some(1)),
        ];
        assert_eq!(found.unwrap(), expected);
    }

    #[test]
    fn slurm_gives_only_cookies() {
        let found = read_from(&[(COOKIES, ""), (TAGS, "9"), (SLURM_COOKIES, "0XA10000,77")]);
        assert_eq!(found.unwrap(), [(0xa1_0000, None, None), (77, None, None)]);
    }

    #[test]
    fn a_bad_item_is_named_with_its_variable() {
        for (name, text) in [
            (TAGS, "256"),
            (TAGS, "-1"),
            (COOKIES, "4294967296"),
            (DEVICES, "x"),
        ] {
            let error = read_from(&[(name, text), (COOKIES, "1")]).unwrap_err();
            assert!(
                error
                    .message()
                    .starts_with(&format!("{name} holds {text:?}")),
                "{error}"
            );
        }
    }
}
