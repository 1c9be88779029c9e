//! Cuts a rule file into lines and words, and words the mistakes that all formats share.

use crate::Error;

pub const MAX_BYTES: usize = 64 << 20;
const MAX_LINE: usize = 4096;

/// A failure is the cause and the fix. [`read`] adds the line.
pub type Parsed<T> = Result<T, String>;

/// The words of one line, without its comment.
pub struct Line<'t> {
    pub number: usize,
    rest: &'t str,
}

/// Calls `each` for every line that has words. It must use them all.
pub fn read(text: &str, mut each: impl FnMut(&mut Line<'_>) -> Parsed<()>) -> Result<(), Error> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (number, rest) in (1..).zip(lines) {
        let mut line = Line { number, rest };
        if line.peek().is_none() {
            continue;
        }
        let outcome = match rest {
            _ if rest.contains('\0') => Err("this is not text: save the file as UTF-8".into()),
            _ if rest.len() > MAX_LINE => {
                Err(format!("split this line: it is over {MAX_LINE} bytes"))
            }
            _ => each(&mut line).and_then(|()| line.finish()),
        };
        outcome.map_err(|message| Error::at(number, message))?;
    }
    Ok(())
}

/// Byte-order marks and zero-width spaces come with saving, joining and pasting.
fn is_space(letter: char) -> bool {
    letter.is_whitespace() || matches!(letter, '\u{feff}' | '\u{200b}' | '\u{1a}')
}

/// A user's word, fit to be shown in a message.
pub fn shown(word: &str) -> String {
    let short: String = word.chars().take(60).collect();
    let more = if short.len() < word.len() { "..." } else { "" };
    format!("`{}{more}`", short.escape_debug()).replace("\\\"", "\"")
}

fn listed(choices: &[&str]) -> String {
    let quoted: Vec<_> = choices.iter().map(|word| format!("`{word}`")).collect();
    match quoted.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => quoted.concat(),
    }
}

/// The message for a word that is none of `choices`.
pub fn unknown(what: &str, word: &str, choices: &[&str]) -> String {
    let lower: String = word.chars().take(60).flat_map(char::to_lowercase).collect();
    let distances = choices
        .iter()
        .map(|choice| (strsim::osa_distance(&lower, &choice.to_lowercase()), choice));
    let fix = match distances.min() {
        Some((distance, near)) if distance <= (near.len() + 1) / 3 => {
            format!("did you mean `{near}`?")
        }
        _ => format!("use {}", listed(choices)),
    };
    format!("{} is not a known {what}: {fix}", shown(word))
}

/// The value that `word` stands for, in either case.
pub fn choose<T: Copy>(what: &str, word: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(word));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        unknown(what, word, &names)
    })
}

/// Fills a place that may be filled only once.
pub fn once<T>(place: &mut Option<T>, name: &str, value: T) -> Parsed<()> {
    match place.replace(value) {
        None => Ok(()),
        Some(_) => Err(format!("`{name}` is given twice: remove one")),
    }
}

impl<'t> Line<'t> {
    /// The next word, and what follows it.
    fn split(&self) -> Option<(&'t str, &'t str)> {
        let rest = self.rest.trim_start_matches(is_space);
        let end = rest.find(|letter| is_space(letter) || letter == '#');
        let (word, rest) = rest.split_at(end.unwrap_or(rest.len()));
        (!word.is_empty() && !word.starts_with("//")).then_some((word, rest))
    }

    pub fn peek(&self) -> Option<&'t str> {
        self.split().map(|(word, _)| word)
    }

    /// `what` describes the word, in case it is missing.
    pub fn word(&mut self, what: &str) -> Parsed<&'t str> {
        let missing = || format!("the line ends too soon: add {what}");
        let (word, rest) = self.split().ok_or_else(missing)?;
        self.rest = rest;
        Ok(word)
    }

    /// Takes the next word if it is `keyword`.
    pub fn accept(&mut self, keyword: &str) -> bool {
        let is_next = self
            .peek()
            .is_some_and(|word| word.eq_ignore_ascii_case(keyword));
        is_next && self.word(keyword).is_ok()
    }

    /// Takes the next word, which must be one of `choices`.
    pub fn keyword(&mut self, choices: &[&'static str]) -> Parsed<&'static str> {
        match choices.iter().find(|choice| self.accept(choice)) {
            Some(choice) => Ok(choice),
            None => Err(unknown("word here", self.word(&listed(choices))?, choices)),
        }
    }

    /// Items with commas between them, and perhaps spaces as well.
    pub fn list<T>(&mut self, what: &str, item: impl Fn(&str) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        loop {
            let word = self.word(what)?;
            for part in word.split(',').filter(|part| !part.is_empty()) {
                items.push(item(part)?);
            }
            let goes_on = self.peek().is_some_and(|next| next.starts_with(','));
            if !word.ends_with(',') && !goes_on {
                return Ok(items);
            }
        }
    }

    /// A word, or the words of a range that has spaces round its dash or colon.
    pub fn range(&mut self, what: &str) -> Parsed<String> {
        const JOINTS: [char; 3] = ['-', '\u{2013}', ':'];
        let mut range = self.word(what)?.to_owned();
        while range.ends_with(JOINTS) || self.peek().is_some_and(|next| next.starts_with(JOINTS)) {
            range += self.word("the end of the range")?;
        }
        Ok(range)
    }

    /// The text between double quotes, with its backslashes still in it.
    pub fn quoted(&mut self, what: &str) -> Parsed<&'t str> {
        let Some(inside) = self.rest.trim_start_matches(is_space).strip_prefix('"') else {
            let found = shown(self.word(what)?);
            return Err(format!(
                "{found} is not in plain double quotes: write {what}"
            ));
        };
        let mut is_escaped = false;
        let end = inside.find(|letter| {
            let closes = letter == '"' && !is_escaped;
            is_escaped = letter == '\\' && !is_escaped;
            closes
        });
        let end = end.ok_or("the quotation is not closed: add a `\"`")?;
        self.rest = &inside[end + 1..];
        Ok(&inside[..end])
    }

    fn finish(&self) -> Parsed<()> {
        self.peek().map_or(Ok(()), |word| {
            let word = shown(word);
            Err(format!(
                "{word} is left over: remove it, or start a comment with `#`"
            ))
        })
    }
}
