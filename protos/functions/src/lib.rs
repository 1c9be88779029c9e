//! The stock network functions, and the rule files that configure them.

/// A stock function, ready to load.
#[derive(Clone, Debug)]
pub struct Configured {
    /// An ordinary XDP object.
    pub object: &'static [u8],
    /// The maps that the rules decide. They are made afresh whenever the rules change, while the
    /// function's other maps keep their contents.
    pub tables: Vec<Table>,
}

/// What one map is to hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub map: &'static str,
    /// Keys and values, as they lie in the map.
    pub entries: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{message}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct Error {
    /// Counted from 1. Nothing if no single line is at fault.
    pub line: Option<usize>,
    pub message: String,
}

/// The names that [`configure`] takes.
pub const NAMES: &[&str] = &[];

/// `rules` is the text of the function's rule file; empty if it has none.
pub fn configure(name: &str, _rules: &str) -> Result<Configured, Error> {
    Err(Error {
        line: None,
        message: format!("there is no stock function {name:?}: use one of {NAMES:?}"),
    })
}
