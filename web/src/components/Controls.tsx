/** Controls that several panels share. */
import { TriangleAlert, type IconNode } from "lucide";
import { h } from "preact";
import { useState } from "preact/hooks";
import type { Quantity } from "../types.ts";

export function Icon({ of }: { of: IconNode }) {
  return (
    <svg class="icon" viewBox="0 0 24 24" aria-hidden="true">
      {of.map(([tag, attributes]) => h(tag, attributes))}
    </svg>
  );
}

interface IconButtonProps {
  icon: IconNode;
  label: string;
  disabled?: boolean;
  pressed?: boolean;
  /** Whether both clicks of a double click count. */
  repeats?: boolean;
  onClick(): unknown;
}

export function IconButton({ icon, label, pressed, repeats, ...rest }: IconButtonProps) {
  return (
    <button
      class="plain"
      title={label}
      aria-label={label}
      aria-pressed={pressed}
      data-repeats={repeats}
      {...rest}
    >
      <Icon of={icon} />
    </button>
  );
}

interface MenuProps {
  label: string;
  /** Each option's value and text. */
  options: [string, string][];
  value?: string;
  placeholder?: string;
  onSelect(value: string): unknown;
}

/** A controlled menu: it returns to `value`, or the placeholder, once `onSelect` has settled. */
export function Menu({ label, options, value = "", placeholder, onSelect: onPick }: MenuProps) {
  const [pendingValue, setPendingValue] = useState<string | null>(null);
  return (
    <select
      aria-label={label}
      value={pendingValue ?? value}
      onChange={async ({ currentTarget }) => {
        setPendingValue(currentTarget.value);
        await onPick(currentTarget.value);
        setPendingValue(null);
      }}
    >
      {placeholder && (
        <option value="" hidden>
          {placeholder}
        </option>
      )}
      {options.map(([option, text]) => (
        <option key={option} value={option}>
          {text}
        </option>
      ))}
    </select>
  );
}

interface TextFieldProps {
  label: string;
  value: string;
  class?: string;
  onEnter(text: string): unknown;
}

/** A text field that commits on Enter or blur. Escape discards the input. */
export function TextField({ label, value, onEnter, ...rest }: TextFieldProps) {
  const [draft, setDraft] = useState<string | null>(null);
  return (
    <input
      {...rest}
      aria-label={label}
      maxLength={64}
      value={draft ?? value}
      onInput={(event) => setDraft(event.currentTarget.value)}
      onKeyDown={({ key, currentTarget }) => {
        if (key === "Escape") currentTarget.value = value;
        if (key === "Escape" || key === "Enter") currentTarget.blur();
      }}
      onBlur={async ({ currentTarget }) => {
        if (currentTarget.value !== value) await onEnter(currentTarget.value);
        setDraft(null);
      }}
    />
  );
}

export const Brand = () => <span class="brand">lesionfield</span>;

export function Numbers({ of }: { of: Quantity[] }) {
  return (
    <dl class="numbers">
      {of.map(({ label, value, unit }) => (
        <div key={label}>
          <dt>{label}</dt>
          <dd>
            {value} <small>{unit}</small>
          </dd>
        </div>
      ))}
    </dl>
  );
}

export function Flags({ of }: { of: string[] }) {
  return (
    <>
      {of.map((flag) => (
        <p class="flag" key={flag}>
          <Icon of={TriangleAlert} />
          {flag}
        </p>
      ))}
    </>
  );
}
