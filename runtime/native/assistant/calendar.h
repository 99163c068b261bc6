/* Patterns for the days and times that there are. */
#ifndef NPUC_ASSISTANT_CALENDAR_H
#define NPUC_ASSISTANT_CALENDAR_H

#define YEAR "[1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9]"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DAY "(0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
#define DATE "((" YEAR ")-(" DAY ")|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define SECOND CLOCK ":[0-5]\\d"

#endif
