//! Telling a private key from the name of its file.

/// Whether a setting's value may be a private key, which must reach no log or bug report.
pub fn is_pasted_key(value: &str) -> bool {
    /// An Ed25519 key in base64, which is the shortest.
    const SHORTEST: usize = 64;
    let digits = String::from_iter(value.split_whitespace());
    let is_digit = |it: u8| it.is_ascii_alphanumeric() || b"+/=".contains(&it);
    // Secret stores hold a file in base64. There PEM's dashes read "LS0t", and DER starts with "M".
    let is_encoded = digits.len() >= SHORTEST
        && digits.bytes().all(is_digit)
        && (digits.contains("LS0t") || digits.starts_with('M'));
    is_encoded || value.contains("-----") || value.contains("PRIVATE KEY")
}
