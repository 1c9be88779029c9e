//! What a guest's programs have printed, until the guest reads it.

use std::collections::VecDeque;

use weft_runtime::{Line, Trace};

const KEPT: usize = 256;

#[derive(Default)]
pub struct Printed {
    /// Each with how many were lost just before it. The oldest make way.
    lines: VecDeque<(usize, Line)>,
    /// How many were lost after the last.
    lost: usize,
}

impl Printed {
    pub fn keep(&mut self, trace: &Trace) {
        for line in trace.lines().iter().filter(|line| line.author.is_guest) {
            if self.lines.len() == KEPT
                && let Some((lost, _)) = self.lines.pop_front()
            {
                self.lines[0].0 += lost + 1;
            }
            self.lines
                .push_back((std::mem::take(&mut self.lost), *line));
        }
        self.lost += trace.lost_by_guest();
    }

    /// The oldest lines, until the text has reached `enough` bytes.
    pub fn take(&mut self, enough: usize) -> String {
        let gap = |lost| match lost {
            0 => String::new(),
            _ => format!("(lines lost: {lost})\n"),
        };
        let mut text = String::new();
        while text.len() < enough {
            match self.lines.pop_front() {
                Some((lost, line)) => text += &format!("{}{line}\n", gap(lost)),
                None => return text + &gap(std::mem::take(&mut self.lost)),
            }
        }
        text
    }
}
